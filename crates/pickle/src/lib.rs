//! Read Python pickles without running their code, and find the tensors in them.
