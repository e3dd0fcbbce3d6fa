"""What the request schemas share: the rule for undeclared fields, and errors that name one."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Tag, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from mmstitch.errors import InvalidRequestError
from mmstitch_gateway.frontends.http.surrogates import replace_lone_surrogates
from mmstitch_gateway.json_object import JsonObject

_Model = TypeVar("_Model", bound=BaseModel)
_Item = TypeVar("_Item")

# Fields that we cannot honour, each with the values that ask for nothing. Clients often send those.
RefusedFields = Mapping[str, Sequence[Any]]

_MAX_FIELD_CHARACTERS = 200


class CheckedObject(BaseModel):
    """An object of a request. As in vLLM, it may have fields that are not declared.

    It refuses by name those in `refused`, which would be silently wrong if they were ignored.
    """

    model_config = ConfigDict(extra="allow")

    refused: ClassVar[RefusedFields] = {}

    @model_validator(mode="after")
    def _refuse(self) -> Self:
        for name in sorted(self.model_fields_set.intersection(self.refused)):
            value = getattr(self, name)
            if value is not None and value not in self.refused[name]:
                raise unsupported(name, self.refused[name])
        return self

    def extra(self, name: str) -> Any:
        """A field that is not declared, or None."""
        return (self.model_extra or {}).get(name)

    def given(self, *names: str) -> JsonObject:
        """Those of the named fields that have a value, declared or not."""
        fields = self.__dict__ | (self.model_extra or {})
        return {name: fields[name] for name in names if fields.get(name) is not None}


def unsupported(field: str, neutral: Sequence[Any] = ()) -> PydanticCustomError:
    """The error with which an object's validator refuses one of its fields."""
    listed = " or ".join(map(json.dumps, neutral))
    problem = f"only {listed} is supported" if neutral else "not supported"
    return PydanticCustomError("unsupported", "{problem}", {"problem": problem, "field": field})


def _string_or_list(value: Any) -> str:
    """Without this, a fault in one item would be reported as "not a string"."""
    return "string" if isinstance(value, str) else "list"


StringOrList = Annotated[
    Annotated[str, Tag("string")] | Annotated[list[_Item], Tag("list")],
    Discriminator(_string_or_list),
]


def parse_body(schema: type[_Model], body: bytes) -> _Model:
    """Raises InvalidRequestError, which names the first field that is wrong."""
    body = replace_lone_surrogates(body)
    try:
        return schema.model_validate_json(body)
    except ValidationError as error:
        raise _refusal(error, _loads_or_none(body), {}) from None


def parse_fields(schema: type[_Model], fields: JsonObject, names: Mapping[str, str]) -> _Model:
    """Check a request that was translated from another API. `names` has that API's own names."""
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise _refusal(error, fields, names) from None


def _loads_or_none(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return None


def _refusal(error: ValidationError, request: Any, names: Mapping[str, str]) -> InvalidRequestError:
    first = error.errors(include_input=False)[0]
    path = _path_within(request, first["loc"])
    if first["type"] == "missing":
        path.append(str(first["loc"][-1]))
    elif first["type"] == "unsupported":  # it is reported on the object that holds the field
        path.append(first["ctx"]["field"])
    if path:
        path[0] = names.get(path[0], path[0])
    field = ".".join(path)[:_MAX_FIELD_CHARACTERS]
    problem = first["msg"].removeprefix("Value error, ")
    return InvalidRequestError(f"{field or 'the body'}: {problem}", field or None)


def _path_within(value: Any, location: Sequence[int | str]) -> list[str]:
    """An error's location, less the tags of unions, which pydantic adds and no request has."""
    path = []
    tags: tuple[object, ...] = ()  # that the object at hand may have in a union
    for step in location:
        is_index = isinstance(value, list) and isinstance(step, int)
        if step in tags:
            tags = ()
        elif is_index or (isinstance(value, dict) and step in value):
            path.append(str(step))
            value = value[step]
            tags = _union_tags(value) if isinstance(value, dict) else ()
    return path


def _union_tags(part: JsonObject) -> tuple[object, ...]:
    return (part.get("type") or implied_type(part),)


def implied_type(part: JsonObject) -> str | None:
    """The type of a message's part that has none, if it holds an image or a video."""
    return next((key for key in ("image_url", "video_url") if key in part), None)
