"""Enums on the wire. Our members are named as the protos' values, less the prefix."""

from typing import Any, Generic, TypeVar

from mmstitch.types.enums import ReplyEnum
from mmstitch.types.layout import RowRole
from mmstitch.types.results import CacheResult, Dtype, FinishReason
from mmstitch.v1 import embedding_pb2, gateway_pb2, image_pb2

_Enum = TypeVar("_Enum", bound=ReplyEnum)


class EnumTable(Generic[_Enum]):
    """Converts one enum in both directions.

    A number that this release does not know reads as UNKNOWN, which is passed on as UNSPECIFIED.
    """

    def __init__(self, enum: type[_Enum], proto_enum: Any, prefix: str) -> None:
        self._unknown = enum.UNKNOWN
        self._numbers = {member: proto_enum.Value(prefix + member.name) for member in enum}
        self._numbers[enum.UNKNOWN] = proto_enum.Value(prefix + "UNSPECIFIED")
        self._members = {number: member for member, number in self._numbers.items()}

    def to_proto(self, member: _Enum) -> Any:
        return self._numbers[member]

    def from_proto(self, number: int) -> _Enum:
        return self._members.get(number, self._unknown)


CACHE_RESULTS = EnumTable(CacheResult, embedding_pb2.CacheResult, "CACHE_RESULT_")
DTYPES = EnumTable(Dtype, embedding_pb2.Dtype, "DTYPE_")
FINISH_REASONS = EnumTable(FinishReason, gateway_pb2.FinishReason, "FINISH_REASON_")
ROW_ROLES = EnumTable(RowRole, image_pb2.RowRole, "ROW_ROLE_")
