"""The vision transformers that several families share: pieces in, a vector for each patch out."""
