"""The tokenizer as transformers rebuilds it, which is the one that vLLM uses.

transformers' loader imports torch wherever that is installed. So it runs in a child process, which
hands back its tokenizer in the form of a tokenizer.json.
"""

import subprocess
import sys

from tokenizers import Tokenizer

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint

_PROGRAM = """
import sys
sys.modules["torch"] = None  # as if it were absent, which saves seconds
from transformers import AutoTokenizer
# Given a tekken.json, it would otherwise hand the work to mistral-common.
options = {"trust_remote_code": False, "mistral_format": False}
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], **options)
sys.stdout.buffer.write(tokenizer.backend_tokenizer.to_str().encode())
"""


def load_as_transformers(checkpoint: Checkpoint, reason: str) -> Tokenizer:
    """`reason` says why transformers is asked, for the error if it fails."""
    if "added_tokens_decoder" not in checkpoint.read_json("tokenizer_config.json"):
        checkpoint.holds("added_tokens.json")  # this downloads it, for transformers to find
    command = [sys.executable, "-P", "-c", _PROGRAM, str(checkpoint.folder)]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise SetupError(
            f"transformers cannot load the tokenizer of {checkpoint.name!r} ({reason}): {cause}"
        )
    tokenizer: Tokenizer = Tokenizer.from_buffer(child.stdout)
    return tokenizer
