"""The local backend: transformers in the gateway's process, one answer at a time."""
