"""The encoder: turns images into embeddings, and caches them.

A call goes down these layers, which `app` builds and joins:

- `servicer`: gRPC. It turns requests into cache keys, and results into replies.
- `encoder`: get or encode. It looks in the `cache`, and runs one encode for all who miss.
- `tiles`, then `pipeline`: skip the pieces that are cached, and decode, batch and assemble.
- `scheduling` forms the batches, and `towers` runs them.
"""
