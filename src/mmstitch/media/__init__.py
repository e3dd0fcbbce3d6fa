"""Reading callers' files: the limits and the hashes in `intake`, and the formats in `image`."""
