"""What has to be known of each format's structure, beyond what Pillow tells.

Most modules have a `repair`. It takes a file that Pillow has refused, and returns it with sound
framing and less metadata. It never adds pixel data, so a file that lacks pixels still fails.
"""
