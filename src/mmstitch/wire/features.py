"""The names that a service may list under `features` in its GetInfo reply.

A caller uses a method or a request field that is newer than release 0.1 only with a peer that
lists its feature. Release 0.1's services would drop the field, and later ones refuse the request.
"""

GET_OR_ENCODE = "get_or_encode"  # an encoder has the method GetOrEncode
