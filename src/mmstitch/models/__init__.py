"""A model's files, and each family's geometry. Nothing here needs torch or the weights."""
