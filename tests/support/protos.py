"""The protos of release 0.1, and messages as a newer release might send them."""

from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool

RELEASED = Path(__file__).parents[2] / "proto" / "released.binpb"

# Field 1000, as a varint of value 1. Merged into any of our messages, it is an unknown field.
NEWER_FIELD = b"\xc0\x3e\x01"


def released_files():
    """The descriptor of each released file, in a pool apart from today's."""
    pool = descriptor_pool.DescriptorPool()
    files = descriptor_pb2.FileDescriptorSet.FromString(RELEASED.read_bytes()).file
    return [pool.AddSerializedFile(file.SerializeToString()) for file in files]
