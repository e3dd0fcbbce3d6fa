import copy
import json
import pickle

import pytest

from mmstitch.errors import IncompatibleError
from mmstitch.types.layout import RowRole
from mmstitch.types.results import CacheResult, Dtype, FinishReason
from mmstitch.v1 import gateway_pb2
from mmstitch.wire.embeddings import dtype_from_proto
from tests.support.protos import released_files

ENUMS = [CacheResult, Dtype, FinishReason, RowRole]


def test_a_released_enum_gains_no_value():
    """Release 0.1's client crashes on a value that it does not know. Use a new field instead."""
    released = [enum for file in released_files() for enum in file.enum_types_by_name.values()]
    assert {enum.name for enum in released} >= {enum.__name__ for enum in ENUMS}
    for enum in released:
        current = gateway_pb2.DESCRIPTOR.pool.FindEnumTypeByName(enum.full_name)
        assert set(current.values_by_number) == set(enum.values_by_number), enum.name


@pytest.mark.parametrize("enum", ENUMS)
def test_unknown_prints_copies_and_pickles_but_is_no_member(enum):
    assert json.dumps(enum.UNKNOWN) == f'"{enum.UNKNOWN}"' == '"unknown"'
    assert copy.deepcopy(enum.UNKNOWN) is enum.UNKNOWN
    for value in (enum.UNKNOWN, *enum):
        assert pickle.loads(pickle.dumps(value)) is value
    assert enum.UNKNOWN not in list(enum)
    with pytest.raises(ValueError, match="not a valid"):
        enum("unknown")


def test_an_encoder_that_declares_a_new_dtype_is_incompatible():
    with pytest.raises(IncompatibleError, match="dtype is unknown"):
        dtype_from_proto(99)
