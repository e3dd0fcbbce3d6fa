"""The reader of tokenizer.json, for the tokenizer and for backends that turn IDs into text."""

from tokenizers import Tokenizer

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """The tokenizer exactly as its file describes it.

    transformers 5 rebuilds some tokenizers from their vocabulary alone, and then splits
    whitespace otherwise than the model saw in training.
    """
    path = checkpoint.file("tokenizer.json")
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(checkpoint.read_text(path.name) or "")
    except Exception as error:  # the library raises no narrower class
        raise SetupError(f"cannot load {path}: {error}") from None
    # A file saved after training may still have these on.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def named_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """The spellings of `bos_token` and its like, which chat templates use as variables."""
    config = checkpoint.read_json("special_tokens_map.json")
    config = config | checkpoint.read_json("tokenizer_config.json")
    extra = config.get("extra_special_tokens")
    if isinstance(extra, dict):
        config = config | extra
    tokens = {}
    for name, value in config.items():
        spelling = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(spelling, str):
            tokens[name] = spelling
    return tokens
