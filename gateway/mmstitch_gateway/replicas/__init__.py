"""One pool for tokenizers, encoders and vLLM servers: membership, health and failover."""
