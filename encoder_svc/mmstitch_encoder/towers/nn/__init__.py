"""The layers that towers are built from, as plain tensors: nothing here is ever trained.

A batch is packed: the tokens of all its pieces lie end to end in one (tokens, width) tensor.
"""
