//! Read and write the ggml, ggmf and ggjt model files that came before GGUF.
