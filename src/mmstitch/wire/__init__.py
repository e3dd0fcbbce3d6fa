"""Between our dataclasses and the generated gRPC types, which stop at servicers and clients."""
