//! Read and write GGUF files, quantised tensors and split sets included.
