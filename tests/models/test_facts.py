"""A new field must not change a fingerprint by accident, nor be forgotten by it."""

import dataclasses
from importlib import import_module

import pytest

from mmstitch.models.facts import DigestedConfig, Facts
from mmstitch.models.families import FAMILIES
from mmstitch.models.families.base import Geometry


def descendants(base):
    for family in [*FAMILIES.values(), "mistral"]:
        import_module(f"mmstitch.models.families.{family}")
        import_module(f"mmstitch_encoder.towers.families.{family}")
    for child in base.__subclasses__():
        yield child
        yield from descendants(child)


def field_names(kind):
    if issubclass(kind, Geometry):
        return [field.name for field in dataclasses.fields(kind)]
    return list(kind.model_fields)


@pytest.mark.parametrize("kind", [*descendants(Geometry), *descendants(DigestedConfig)])
def test_every_field_is_listed_once_as_a_fact_or_as_left_out(kind):
    listed = [*kind.facts.always, *kind.facts.unless_default, *kind.facts.left_out]
    assert sorted(listed) == sorted(field_names(kind))


def test_a_new_option_changes_the_facts_only_when_it_is_used():
    class Released(DigestedConfig):
        facts = Facts(always=("side",))
        side: int = 14

    class Newer(Released):
        facts = Facts(always=("side",), unless_default={"frames": 1}, left_out=("label",))
        frames: int = 1
        label: str = ""

    assert Newer(label="any").fact_values() == Released().fact_values() == {"side": 14}
    assert Newer(frames=2).fact_values() == {"side": 14, "frames": 2}
