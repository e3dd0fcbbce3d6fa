import psutil
import pytest

from mmstitch import Client
from mmstitch.errors import SetupError
from tests.support.checkpoints import altered
from tests.support.pictures import png
from tests.support.processes import up
from tests.support.services import Tokenizing


def test_a_tokenizer_in_this_mode_gives_transformers_ids_and_loads_no_torch(tiny, reference):
    image, text = png(90, 40), "Say <image>\n\n1"
    with up(tiny, "--backend", "none", "--tokenizer-mode", "transformers") as stack:
        with Client(stack.gateway) as client:
            assert client.tokenize("What?", [image]).token_ids == reference.token_ids(
                "What?", [image]
            )
            assert 3 not in client.tokenize(text).token_ids  # a typed image token stays text
        (child,) = (c for c in psutil.Process(stack.pid).children() if "tokenizer" in c.cmdline())
        assert child.environ()["MMSTITCH_TOKENIZER_MODE"] == "transformers"
        if psutil.LINUX:
            assert not any("libtorch" in region.path for region in child.memory_maps())


def test_a_tokenizer_that_transformers_cannot_load_stops_the_start(tiny, tmp_path):
    folder = altered(tiny, tmp_path / "m")
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(SetupError, match=r"transformers cannot load .*--tokenizer-mode"):
        Tokenizing(folder, "transformers")
