"""The Redis tier, for the encoder and the vLLM connector. It needs the package `redis`."""
