//! Tokenizer vocabularies between SentencePiece, tokenizer.json and GGUF metadata.
