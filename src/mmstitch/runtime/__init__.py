"""What every server shares: start and drain, admission, budgets, TLS, telemetry and gRPC."""
