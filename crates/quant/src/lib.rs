//! Decode and encode ggml's quantised block types, bit for bit.
