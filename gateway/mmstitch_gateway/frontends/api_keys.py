"""Authentication, for both frontends: an API key stands for a namespace of the cache."""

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


class ApiKeys:
    """The keys that the gateway accepts, and the caller that each stands for.

    With none, everyone is let in, and may administer the gateway's own namespace.
    """

    def __init__(self, settings: AccessSettings) -> None:
        self._default_namespace = settings.namespace
        self._callers: dict[bytes, Caller] = {}  # by the key's digest
        for label, entry in _entries(settings.api_keys, "--api-keys"):
            namespace, _, key = map(str.strip, entry.partition(":"))
            if not (namespace and key):
                raise SetupError(f"{label} is not NAMESPACE:KEY")
            self._add(label, key, Caller(namespace, is_admin=False))
        for label, key in _entries(settings.admin_keys, "--admin-keys"):
            self._add(label, key, Caller(self._default_namespace, is_admin=True))

    @property
    def are_required(self) -> bool:
        return bool(self._callers)

    def authenticate(self, headers: Headers) -> Caller:
        """The caller of a request. With an admin key, a header may choose its namespace."""
        if self.are_required:
            caller = self._find(headers)
        else:
            caller = Caller(self._default_namespace, is_admin=True)
        namespace = unquote(headers.get(NAMESPACE_HEADER, "")) or caller.namespace
        has_admin_key = self.are_required and caller.is_admin
        if namespace != caller.namespace and not has_admin_key:
            raise PermissionDeniedError("choosing a namespace needs an admin key (--admin-keys)")
        return Caller(namespace, caller.is_admin)

    def _find(self, headers: Headers) -> Caller:
        keys = _given_keys(headers)
        if not keys:
            raise UnauthenticatedError(
                "send an API key: the header Authorization: Bearer KEY or x-api-key: KEY, "
                "or a command's --api-key"
            )
        # Every digest is compared, so timing reveals neither a key's length nor its position.
        found = [
            caller
            for given in map(_digest, keys)
            for known, caller in self._callers.items()
            if hmac.compare_digest(known, given)
        ]
        if not found:
            raise UnauthenticatedError("the API key is not known")
        return found[0]

    def _add(self, label: str, key: str, caller: Caller) -> None:
        if not _KEY.fullmatch(key):
            raise SetupError(f"{label} has a key with a space, or a character outside ASCII")
        registered = self._callers.setdefault(_digest(key), caller)
        if registered != caller:
            raise SetupError(f"{label} repeats a key that has another namespace or role")


def _given_keys(headers: Headers) -> list[str]:
    """Anthropic's clients send x-api-key, and both headers if they have a token too."""
    scheme, _, token = headers.get("authorization", "").strip().partition(" ")
    keys = [token] if scheme.lower() == "bearer" else []
    if "x-api-key" in headers:
        keys.append(headers["x-api-key"])
    return [key.strip() for key in keys]


def _entries(value: SecretStr | None, flag: str) -> list[tuple[str, str]]:
    """A list's entries, each after a label for error messages, which must not quote a key."""
    if value is None:
        return []
    text = _COMMENT.sub("", value.get_secret_value())
    if text.lstrip().startswith(("'", '"')):
        raise SetupError(f"{flag} starts with a quotation mark; write the list without quotes")
    entries = [part.strip() for part in re.split("[,\n]", text) if part.strip()]
    if not entries:
        raise SetupError(f"{flag} is set, but holds no key")
    return [(f"entry {number} of {flag}", entry) for number, entry in enumerate(entries, 1)]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
