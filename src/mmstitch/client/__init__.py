"""The Python client: asynchronous, with a blocking wrapper."""
