"""The HTTP door, which speaks OpenAI's chat API."""
