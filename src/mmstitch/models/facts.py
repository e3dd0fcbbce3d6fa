"""The explicit lists of fields that go into the cache fingerprint and the model identity.

If those digests took whatever fields a class has, one new field would empty every user's cache,
and make new and old replicas refuse each other.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from mmstitch.models.checkpoint import ConfigSection


@dataclass(frozen=True)
class Facts:
    """The fields of one class that go into a digest. A test checks that it names every field.

    A field that is added to a released class goes into `unless_default` or `left_out`.
    """

    always: tuple[str, ...] = ()
    # A newer option, with the value at which it changes nothing. At that value it is omitted.
    unless_default: Mapping[str, Any] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()  # these affect neither token IDs nor rows

    def plus(self, *always: str) -> "Facts":
        """The facts of a subclass that has more fields."""
        return Facts(self.always + always, self.unless_default, self.left_out)

    def select(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of an object's field values that go into a digest."""
        selected = {name: values[name] for name in self.always}
        for name, default in self.unless_default.items():
            if values[name] != default:
                selected[name] = values[name]
        return selected


class DigestedConfig(ConfigSection):
    """A config whose `facts` go into a digest: a tower's config, or a family's image options."""

    facts: ClassVar[Facts] = Facts()

    def fact_values(self) -> dict[str, Any]:
        """The listed fields, as JSON values."""
        return self.facts.select(self.model_dump(mode="json"))
