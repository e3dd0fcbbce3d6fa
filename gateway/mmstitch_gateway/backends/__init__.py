"""Backends run the language model on a tokenized prompt and its images' embeddings."""
