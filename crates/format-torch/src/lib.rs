//! Read and write PyTorch checkpoints without Python and without running their code.
