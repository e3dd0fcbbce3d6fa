"""The gateway's clients of the tokenizer and the encoders."""
