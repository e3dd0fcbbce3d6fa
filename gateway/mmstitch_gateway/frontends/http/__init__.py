"""The HTTP frontend: what all routes share, with each API's own JSON in a package below."""
