"""What a service declares in its GetInfo reply, so that a caller sends it only what it knows."""

GET_OR_ENCODE = "get_or_encode"  # an encoder has the method GetOrEncode
