"""The vLLM backend: stock servers, through their render, generate and derender routes."""
