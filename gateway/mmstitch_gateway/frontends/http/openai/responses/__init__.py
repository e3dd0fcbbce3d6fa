"""OpenAI's Responses API, as vLLM serves it without its store."""
