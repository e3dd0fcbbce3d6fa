"""The connector that vLLM loads, to read embeddings from Redis. See docs/backends.md."""
