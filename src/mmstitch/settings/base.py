"""How nested groups of settings become flat flags and variables.

A field `redis_url` is the flag `--redis-url` and the variable `MMSTITCH_REDIS_URL`, in whichever
group it stands. If two groups of one command have a field of the same name, the flag sets both.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, create_model, field_validator
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, SettingsConfigDict

from mmstitch.errors import SetupError, first_problem


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def variable(field: str) -> str:
    return f"MMSTITCH_{field.upper()}"


def _strip_newlines_and_bom(value: Any) -> Any:
    """A value that was read from a file often ends in a newline, and may start with a BOM."""
    return value.strip("\N{BYTE ORDER MARK}\r\n") if isinstance(value, str) else value


class _Environment(BaseSettings):
    """Reads the MMSTITCH_ variables, in any case. An empty one counts as unset."""

    model_config = SettingsConfigDict(env_prefix="MMSTITCH_", env_ignore_empty=True)


class Settings(BaseModel):
    """A group of settings. A field is either one setting, or another group."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    _clean = field_validator("*", mode="before")(_strip_newlines_and_bom)

    @classmethod
    def load(cls, /, **given: Any) -> Self:
        """Build it from flat names. What is not given comes from its variable, or is the default.

        Raises SetupError, naming the flag, for a bad value.
        """
        names = cls.flat_fields().keys()
        if unknown := sorted(given.keys() - names):
            raise SetupError(f"{unknown[0]!r} is not a setting; there are: {', '.join(names)}")
        values = _read_variables(names) | given
        try:
            return cls.model_validate(cls._nest(values))
        except ValidationError as error:
            path, problem = first_problem(error)
            name = next(part for part in path.split(".") if part in names)
            raise SetupError(f"{flag(name)} (or {variable(name)}): {problem}") from None

    @classmethod
    def flat_fields(cls) -> dict[str, FieldInfo]:
        """Every setting, here and in the groups inside, by its name."""
        fields: dict[str, FieldInfo] = {}
        for name, field in cls.model_fields.items():
            group = _group_of(field)
            fields |= group.flat_fields() if group else {name: field}
        return fields

    def flat_values(self) -> Iterator[tuple[str, Any]]:
        """Each setting's name and value."""
        for name, value in self:
            if isinstance(value, Settings):
                yield from value.flat_values()
            else:
                yield name, value

    @classmethod
    def _nest(cls, flat: Mapping[str, Any]) -> dict[str, Any]:
        nested: dict[str, Any] = {}
        for name, field in cls.model_fields.items():
            if group := _group_of(field):
                nested[name] = group._nest(flat)
            elif name in flat:
                nested[name] = flat[name]
        return nested


def _read_variables(names: Iterable[str]) -> dict[str, Any]:
    """The text of each setting whose variable is set."""
    text_fields: dict[str, Any] = dict.fromkeys(names, (str, ""))
    reader = create_model("Environment", __base__=_Environment, **text_fields)
    return reader().model_dump(exclude_unset=True)


def _group_of(field: FieldInfo) -> type[Settings] | None:
    """The group that a field holds. None if it is one setting."""
    kind = field.annotation
    if isinstance(kind, type) and issubclass(kind, Settings):
        return kind
    return None
