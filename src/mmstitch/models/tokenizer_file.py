"""Loads a checkpoint's tokenizer, for the tokenizer service and for backends that write text."""

from tokenizers import Tokenizer

from mmstitch.errors import SetupError
from mmstitch.models.added_tokens import add_configured_tokens
from mmstitch.models.checkpoint import Checkpoint
from mmstitch.models.mistral_layout import MistralCheckpoint
from mmstitch.models.tekken import convert_tekken
from mmstitch.models.transformers_tokenizer import load_as_transformers

# transformers builds a tokenizer from any one of these sets of files.
_SOURCES = (("vocab.json", "merges.txt"), ("tokenizer.model",), ("tekken.json",))


def load_tokenizer(checkpoint: Checkpoint, mode: str = "file") -> Tokenizer:
    """The checkpoint's tokenizer. `mode` is a value of --tokenizer-mode.

    The modes differ because transformers 5 rebuilds some tokenizers from their vocabulary alone,
    and then splits whitespace otherwise than the model saw in training.
    """
    if isinstance(checkpoint, MistralCheckpoint):
        return convert_tekken(checkpoint)
    if not checkpoint.holds("tokenizer.json"):
        _require_sources(checkpoint)
        tokenizer = load_as_transformers(checkpoint, "it has no tokenizer.json")
    elif mode == "transformers":
        tokenizer = load_as_transformers(checkpoint, "--tokenizer-mode")
    else:
        tokenizer = _read_file(checkpoint)
        add_configured_tokens(tokenizer, checkpoint)
    # A file saved after training may still have these on.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _read_file(checkpoint: Checkpoint) -> Tokenizer:
    path = checkpoint.file("tokenizer.json")
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(checkpoint.read_text(path.name) or "")
    except Exception as error:  # the library raises no narrower class
        raise SetupError(f"cannot load {path}: {error}") from None
    return tokenizer


def _require_sources(checkpoint: Checkpoint) -> None:
    """Without any, transformers would build a tokenizer with an empty vocabulary."""
    complete = [names for names in _SOURCES if all(map(checkpoint.holds, names))]
    if not complete:
        choices = "; or ".join(" and ".join(names) for names in _SOURCES)
        raise SetupError(
            f"the model {checkpoint.name!r} has no tokenizer.json, "
            f"nor the files to build it from: {choices}"
        )
