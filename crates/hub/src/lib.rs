//! Models on the Hugging Face Hub as byte sources, read by range requests.
