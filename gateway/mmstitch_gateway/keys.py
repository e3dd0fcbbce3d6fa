"""Who is calling: an API key stands for a namespace of the cache."""

import hashlib
import hmac
import re
from urllib.parse import unquote

from pydantic import SecretStr

from mmstitch.errors import PermissionDeniedError, SetupError, UnauthenticatedError
from mmstitch.runtime.admission import Headers
from mmstitch.runtime.call import NAMESPACE_HEADER, Caller
from mmstitch.settings import AccessSettings

_KEY = re.compile(r"[!-~]+")
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)


class Keys:
    """With none, everyone is let in, and may administer the gateway's own namespace."""

    def __init__(self, settings: AccessSettings) -> None:
        self._default = settings.namespace
        self._callers: dict[bytes, Caller] = {}
        for place, entry in _entries(settings.api_keys, "--api-keys"):
            namespace, _, key = (part.strip() for part in entry.partition(":"))
            if not (namespace and key):
                raise SetupError(f"{place} is not NAMESPACE:KEY")
            self._add(place, key, Caller(namespace, is_admin=False))
        for place, key in _entries(settings.admin_keys, "--admin-keys"):
            self._add(place, key, Caller(self._default, is_admin=True))

    def __bool__(self) -> bool:
        return bool(self._callers)

    def authenticate(self, headers: Headers) -> Caller:
        caller = self._find(headers) if self else Caller(self._default, is_admin=True)
        wanted = unquote(headers.get(NAMESPACE_HEADER, "")) or caller.namespace
        if wanted != caller.namespace and not (self and caller.is_admin):
            raise PermissionDeniedError("choosing a namespace needs an admin key (--admin-keys)")
        return Caller(wanted, caller.is_admin)

    def _find(self, headers: Headers) -> Caller:
        scheme, _, key = headers.get("authorization", "").strip().partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthenticatedError(
                "send an API key: the header Authorization: Bearer KEY, or a command's --api-key"
            )
        # Digests, and all of them: the time tells neither a key's length nor its place.
        given = _digest(key.strip())
        found = [c for known, c in self._callers.items() if hmac.compare_digest(known, given)]
        if not found:
            raise UnauthenticatedError("the API key is not known")
        return found[0]

    def _add(self, place: str, key: str, caller: Caller) -> None:
        if not _KEY.fullmatch(key):
            raise SetupError(f"{place} has a key with a space, or a character outside ASCII")
        if self._callers.setdefault(_digest(key), caller) != caller:
            raise SetupError(f"{place} repeats a key that has another namespace or role")


def _entries(value: SecretStr | None, flag: str) -> list[tuple[str, str]]:
    """Each with a name for its place, since an error must not quote it."""
    if value is None:
        return []
    text = _COMMENT.sub("", value.get_secret_value())
    if text.lstrip().startswith(("'", '"')):
        raise SetupError(f"{flag} starts with a quotation mark; write the list without quotes")
    entries = [entry for part in re.split("[,\n]", text) if (entry := part.strip())]
    if not entries:
        raise SetupError(f"{flag} is set, but holds no key")
    return [(f"entry {number} of {flag}", entry) for number, entry in enumerate(entries, 1)]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
