import psutil
import pytest

from mmstitch import Chat, Client
from mmstitch.errors import SetupError
from tests.support.checkpoints import altered
from tests.support.pictures import png
from tests.support.processes import up
from tests.support.reference import Reference
from tests.support.services import Tokenizing


def test_a_tokenizer_in_this_mode_gives_transformers_ids_and_loads_no_torch(checkpoint):
    model, image, text = checkpoint("qwen3_5"), png(90, 40), "Steps:\n\n1. Look."
    expected = Reference(model).token_ids(text, [image])
    assert Tokenizing(model)(Chat.question(text, 1), [image]).token_ids != expected
    with up(model, "--backend", "none", "--tokenizer-mode", "transformers") as stack:
        with Client(stack.gateway) as client:
            prompt = client.tokenize(text, [image])
            assert prompt.token_ids == expected
            image_token = expected[prompt.runs[0][1].offset]
            assert image_token not in client.tokenize("<|image_pad|>").token_ids  # it stays text
        (child,) = (c for c in psutil.Process(stack.pid).children() if "tokenizer" in c.cmdline())
        assert child.environ()["MMSTITCH_TOKENIZER_MODE"] == "transformers"
        if psutil.LINUX:
            assert not any("libtorch" in region.path for region in child.memory_maps())


def test_a_tokenizer_that_transformers_cannot_load_stops_the_start(tiny, tmp_path):
    folder = altered(tiny, tmp_path / "m")
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(SetupError, match=r"transformers cannot load .*--tokenizer-mode"):
        Tokenizing(folder, "transformers")
