"""The cache: memory in each encoder, then Redis for the fleet."""
