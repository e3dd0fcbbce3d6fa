"""The gateway: the one service that clients talk to.

A request goes down these layers, which `app` builds and joins:

- `frontends`: gRPC and HTTP. They turn requests into plain types, and results into replies.
- `core`: the steps of a request: inspect its images, tokenize, get embeddings, generate.
- `peers`, the clients of the tokenizers and encoders, and `backends`, which run the language model.
- `replicas`: the pool that picks a tokenizer, an encoder or a vLLM server, and fails over.
"""
