"""The forms that an `image_url` may take."""

import base64
import binascii

from mmstitch.errors import InvalidImageError
from mmstitch.prompt import Image


def parse_image_url(url: str) -> Image:
    scheme, _, rest = url.partition(":")
    match scheme.strip().lower():
        case "sha256":
            return Image(sha256=rest)
        case "data":
            # The media type is often wrong, and the bytes tell the format anyway.
            header, _, payload = rest.partition(",")
            if not header.lower().endswith(";base64"):
                raise InvalidImageError("its data URL is not marked as base64")
            try:
                return Image(base64.b64decode(payload, validate=True))
            except (binascii.Error, ValueError):
                raise InvalidImageError("its data URL is not valid base64") from None
    raise InvalidImageError("its URL must be a data URL, or sha256:<hex> for a cached image")
