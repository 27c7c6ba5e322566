//! Read and write safetensors files and sharded folders in fixed memory.
