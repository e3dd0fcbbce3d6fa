"""Generated from proto/mmstitch/v1 by `make proto`."""
