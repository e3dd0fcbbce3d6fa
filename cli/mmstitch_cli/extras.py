"""Says which extra to install, before an import would fail."""

from importlib.util import find_spec

from mmstitch.errors import SetupError

_MODULES = {"encoder": ("torch", "redis", "cachetools"), "local": ("torch",)}
_USERS = {"encoder": "the encoder", "local": "the local backend"}


def require_extra(extra: str) -> None:
    for module in _MODULES[extra]:
        if find_spec(module) is None:
            raise SetupError(f"{_USERS[extra]} needs {module}: install mmstitch[{extra}]")
