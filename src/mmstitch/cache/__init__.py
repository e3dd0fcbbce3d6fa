"""The cache of embeddings: its keys, its entries, and the tiers that hold them."""
