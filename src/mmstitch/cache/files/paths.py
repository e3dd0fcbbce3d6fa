"""Where an entry's file lies within the store: NAMESPACE/FINGERPRINT/SHA256.safetensors."""

import re
import secrets
from string import ascii_lowercase, digits
from urllib.parse import unquote

from mmstitch.cache.keys import Key

_PLAIN_BYTES = frozenset(f"{ascii_lowercase}{digits}-_".encode())
_ENTRY_PATH = re.compile(r"([^/]+)/([0-9a-f]{32})/([0-9a-f]{64})\.safetensors")
_PARTIAL_SUFFIX = re.compile(r"\.[0-9a-f]{16}\.partial$")


def path_of(key: Key) -> str:
    # Dots are escaped for "..", and capitals for the file systems that ignore case.
    folder = "".join(
        chr(byte) if byte in _PLAIN_BYTES else f"%{byte:02X}" for byte in key.namespace.encode()
    )
    return f"{folder}/{key.fingerprint}/{key.sha256}.safetensors"


def key_of(path: str) -> Key | None:
    """None for a file that is not an entry. The store may share its folder with other files."""
    match = _ENTRY_PATH.fullmatch(path)
    if match is None:
        return None
    key = Key(unquote(match[1]), match[2], match[3])
    return key if path_of(key) == path else None


def partial_path(path: str) -> str:
    """A name of its own for one write, until the file is whole."""
    return f"{path}.{secrets.token_hex(8)}.partial"


def key_of_partial(path: str) -> Key | None:
    """The entry that a write was for. None for any other file."""
    whole_path, count = _PARTIAL_SUFFIX.subn("", path)
    return key_of(whole_path) if count else None
