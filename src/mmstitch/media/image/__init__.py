"""How bytes become a picture: what a person sees in a viewer, as 8-bit RGB.

`formats` recognises a file and `file` opens it. `header` decides the size and the orientation
without decoding, and `decode` applies that decision and gives `pixels`.
"""
