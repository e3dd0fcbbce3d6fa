"""The store: a durable tier with one safetensors file for each entry, in a folder or on S3."""
