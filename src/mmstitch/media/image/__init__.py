"""How bytes become a picture: what a person sees in a viewer, as 8-bit RGB.

`header` decides the size and the orientation without decoding, `decode` applies that decision
and gives `pixels`.
"""
