"""The vision transformers and projectors that several families share."""
