"""OpenAI's older completions API, whose prompts are text or token IDs, without images."""
