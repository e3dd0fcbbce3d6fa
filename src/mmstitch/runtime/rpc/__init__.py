"""Both ends of a gRPC call: the caller's channels, and the server's interceptors."""
