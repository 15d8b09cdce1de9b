"""Sources, records, documents and tokenizers."""
