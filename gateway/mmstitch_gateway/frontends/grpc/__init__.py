"""The gRPC frontend: GatewayService."""
