"""Mends half of an emoji, which a client leaves when it cuts a UTF-16 string to a length."""

import re

_HIGH = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_ANY = re.compile(rb"\\u[dD][89a-fA-F]")
# Escaped backslashes and whole pairs are matched too, so that their parts are not taken for halves.
_ESCAPE = re.compile(rb"\\\\|%b%b|(?P<half>%b|%b)" % (_HIGH, _LOW, _HIGH, _LOW))


def replace_lone_surrogates(json_text: bytes) -> bytes:
    """JSON text, with U+FFFD in place of each escape that is half of a surrogate pair."""
    if not _ANY.search(json_text):
        return json_text
    return _ESCAPE.sub(lambda match: rb"\ufffd" if match["half"] else match[0], json_text)
