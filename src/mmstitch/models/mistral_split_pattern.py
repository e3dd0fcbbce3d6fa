"""The wrong split pattern in the tokenizer.json of Mistral Small 3.1 and its relatives.

Those files were converted from tekken.json with another model's pattern. It cuts some text into
other words than the model saw in training, such as a word in single quotes.
"""

import json
import logging

from tokenizers import Tokenizer

from mmstitch.models.checkpoint import Checkpoint
from mmstitch.models.tekken import split_then_bytes

logger = logging.getLogger(__name__)

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_TEKKEN_PATTERN = "|".join(
    [
        f"{_LEAD}{_UPPER}*{_LOWER}+",
        f"{_LEAD}{_UPPER}+{_LOWER}*",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_LEAST_TEKKEN_TOKENS = 100_000  # Mistral's older vocabularies have a third of that
_MISTRAL_TYPES = ("mistral", "ministral", "ministral3")


def check_split_pattern(tokenizer: Tokenizer, checkpoint: Checkpoint, should_fix: bool) -> None:
    """If the tokenizer has the wrong pattern, replace it or else warn."""
    if not _is_tekken(tokenizer, checkpoint) or _has_tekken_pattern(tokenizer):
        return
    # transformers takes its own argument from this file too.
    if should_fix or checkpoint.read_json("tokenizer_config.json").get("fix_mistral_regex"):
        tokenizer.pre_tokenizer = split_then_bytes(_TEKKEN_PATTERN)
        return
    logger.warning(
        "the tokenizer.json of %r has an incorrect regex pattern, so some text gets other tokens "
        "than Mistral's own tokenizer gives; --fix-mistral-regex corrects it",
        checkpoint.name,
    )


def _is_tekken(tokenizer: Tokenizer, checkpoint: Checkpoint) -> bool:
    default_type = "mistral" if checkpoint.config.get("model_type") == "mistral3" else None
    text_type = checkpoint.section("text_config").get("model_type", default_type)
    return text_type in _MISTRAL_TYPES and tokenizer.get_vocab_size() > _LEAST_TEKKEN_TOKENS


def _has_tekken_pattern(tokenizer: Tokenizer) -> bool:
    if tokenizer.pre_tokenizer is None:
        return False
    as_saved: bytes = tokenizer.pre_tokenizer.__getstate__()
    return json.dumps(_TEKKEN_PATTERN) in as_saved.decode()
