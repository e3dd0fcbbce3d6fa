"""Reading callers' files.

`intake` has the limits and the hashes, `image` the formats, and `workers` the processes in which
those formats are read.
"""
