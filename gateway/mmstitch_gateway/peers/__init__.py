"""The gateway's gRPC clients of the tokenizers and the encoders."""
