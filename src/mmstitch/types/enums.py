"""The base of the enums that travel in replies."""

from enum import StrEnum
from typing import Any, ClassVar, Self


class ReplyEnum(StrEnum):
    """An enum whose `UNKNOWN` stands for any value that only a newer release knows.

    `UNKNOWN` is an instance that equals "unknown", but it is not a member. So iteration leaves it
    out of metric labels and tables, and a lookup by value refuses it: a stored entry whose dtype
    is "unknown" fails validation. Only reading a reply gives it.
    """

    UNKNOWN: ClassVar[Self]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        unknown: Any = str.__new__(cls, "unknown")
        unknown._name_ = "UNKNOWN"
        unknown._value_ = "unknown"
        cls.UNKNOWN = unknown

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Pickle by name. The default, by value, could not load `UNKNOWN`."""
        return getattr, (type(self), self.name)
