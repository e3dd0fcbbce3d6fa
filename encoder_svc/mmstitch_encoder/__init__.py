"""The encoder service: vision towers, the batcher and the cache."""
