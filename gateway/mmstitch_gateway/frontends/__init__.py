"""The APIs that clients call. Each converts between its wire format and the core's types."""
