"""A checkpoint that release 0.1 read rightly keeps its fingerprint, and so its cache entries.

The expected values were printed by that release's code. Never record them from today's.
"""

import json
from pathlib import Path

import pytest

from tests.support import docling
from tests.support.saved_forms import FORMS, write_form
from tests.support.services import Embedder

RELEASED = json.loads((Path(__file__).parents[1] / "data/released/saved_forms.json").read_text())


def digests(model):
    embedder = Embedder(model)
    identity = embedder.model.identity
    return {"fingerprint": embedder.pipeline.fingerprint, "config": identity.config_digest}


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_form_keeps_its_fingerprint_and_identity(form, tmp_path):
    assert digests(write_form(form, tmp_path)) == RELEASED[form]


@pytest.mark.real_sizes
def test_real_checkpoints_keep_their_fingerprints_and_identities(smolvlm):
    for model in (smolvlm, docling.require_model()):
        assert digests(model) == RELEASED[model]
