//! Read and write PaddlePaddle checkpoints without Python.
