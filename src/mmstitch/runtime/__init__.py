"""What every server shares: start and drain, admission, fair shares, TLS, telemetry and gRPC."""
