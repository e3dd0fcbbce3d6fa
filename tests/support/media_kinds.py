"""What the HTTP frontend needs to load an image, for tests of its parts without a gateway."""

from dataclasses import replace

from mmstitch.settings import GatewaySettings
from mmstitch_gateway.frontends.http.media_kinds import MediaKind

_DEFAULTS = GatewaySettings.load(model="unused", port=1, tokenizer="a:1", encoder="a:1")


def images(**changes):
    return replace(MediaKind.images(_DEFAULTS), **changes)
