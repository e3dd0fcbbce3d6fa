"""The gateway: orchestration, stitching, the OpenAI door and the backends."""
