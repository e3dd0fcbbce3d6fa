"""The tokenizer service: chat templates, tokenization and placeholder expansion. No torch."""
