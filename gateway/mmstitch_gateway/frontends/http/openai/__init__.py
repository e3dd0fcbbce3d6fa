"""OpenAI's API: its requests as the core's types, and the core's events as its JSON."""
