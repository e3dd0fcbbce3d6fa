"""The added tokens that a checkpoint keeps in its configs, outside tokenizer.json.

A fine-tune often lists its new tokens only there. transformers adds them when it loads the
tokenizer, so the model was trained with them.
"""

import logging
from collections.abc import Iterator
from typing import Any

from pydantic import Field, NonNegativeInt, RootModel, model_validator
from tokenizers import AddedToken, Tokenizer

from mmstitch.models.checkpoint import Checkpoint, ConfigSection, parse_config

logger = logging.getLogger(__name__)

_CONFIG = "tokenizer_config.json"
# Before transformers 4.34, these two held what added_tokens_decoder holds now.
_OLD_NAMES = "special_tokens_map.json"
_OLD_IDS = "added_tokens.json"
# In the order in which transformers numbers those that the vocabulary lacks.
_STANDARD_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


class _SavedToken(ConfigSection):
    """A token in a config: its spelling alone, or an object with the rules for matching it."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_spelling(cls, value: Any) -> Any:
        return {"content": value} if isinstance(value, str) else value

    def as_added(self, is_special: bool) -> AddedToken:
        rules = self.model_dump(exclude_none=True)
        rules["special"] = self.special or is_special
        return AddedToken(**rules)


class _TokenLists(ConfigSection):
    added_tokens_decoder: dict[NonNegativeInt, _SavedToken] = Field(default_factory=dict)
    additional_special_tokens: list[_SavedToken] | None = None
    extra_special_tokens: list[_SavedToken] | dict[str, _SavedToken] | None = None


def add_configured_tokens(tokenizer: Tokenizer, checkpoint: Checkpoint) -> None:
    """Add the tokens that only the configs have. Those of tokenizer.json keep IDs and rules."""
    _mark_special(tokenizer, checkpoint)
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for listed_id, token in _configured_tokens(checkpoint):
        if token.content in known:
            continue
        known.add(token.content)
        tokenizer.add_tokens([token])
        token_id = tokenizer.token_to_id(token.content)
        if listed_id not in (None, token_id):
            logger.warning(
                "the checkpoint lists the token %r at %d, but transformers gives it the next free "
                "ID, and so do we: %d",
                token.content,
                listed_id,
                token_id,
            )


def _mark_special(tokenizer: Tokenizer, checkpoint: Checkpoint) -> None:
    """A token that its entry in the config calls special is so, whatever tokenizer.json says."""
    lists = parse_config(_TokenLists, checkpoint.read_json(_CONFIG), _CONFIG)
    special = {token.content for token in lists.added_tokens_decoder.values() if token.special}
    for token in tokenizer.get_added_tokens_decoder().values():
        if token.content in special and not token.special:
            token.special = True
            tokenizer.add_tokens([token])


def _configured_tokens(checkpoint: Checkpoint) -> Iterator[tuple[int | None, AddedToken]]:
    """Each token with its listed ID, if it has one, in the order that transformers adds them."""
    config = checkpoint.read_json(_CONFIG)
    numbered = parse_config(_TokenLists, config, _CONFIG).added_tokens_decoder
    special = _special_tokens(config, _CONFIG)
    if "added_tokens_decoder" not in config:
        special += _special_tokens(checkpoint.read_json(_OLD_NAMES), _OLD_NAMES)
        numbered = _old_numbered_tokens(checkpoint)
    special_spellings = {token.content for token in special}
    named_spellings = set(named_tokens(checkpoint).values())
    # A token's own entry says whether it is special. The old file has no such entries.
    made_special = named_spellings if "added_tokens_decoder" in config else special_spellings
    for token_id, token in sorted(numbered.items()):
        yield token_id, token.as_added(token.content in made_special)
    for token in special:
        yield None, token.as_added(is_special=True)


def _special_tokens(config: dict[str, Any], source: str) -> list[_SavedToken]:
    """The tokens that a config names, such as `eos_token`, and then those that it lists."""
    lists = parse_config(_TokenLists, config, source)
    named = _named_values(config)
    names = dict.fromkeys([*filter(named.__contains__, _STANDARD_NAMES), *named])
    tokens = [parse_config(_SavedToken, named[name], f"{source}: {name}") for name in names]
    extra = lists.extra_special_tokens
    if extra and isinstance(extra, list):
        return tokens + extra
    return tokens + (lists.additional_special_tokens or [])


def _old_numbered_tokens(checkpoint: Checkpoint) -> dict[int, _SavedToken]:
    if not checkpoint.holds(_OLD_IDS):
        return {}
    ids = parse_config(RootModel[dict[str, int]], checkpoint.read_json(_OLD_IDS), _OLD_IDS).root
    return {token_id: _SavedToken(content=spelling) for spelling, token_id in ids.items()}


def _named_values(config: dict[str, Any]) -> dict[str, Any]:
    extra = config.get("extra_special_tokens")
    if isinstance(extra, dict):
        config = config | extra
    return {
        name: value
        for name, value in config.items()
        if name.endswith("_token") and isinstance(value, str | dict)  # not add_bos_token
    }


def named_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """The spellings of `bos_token` and its like, which chat templates use as variables."""
    config = checkpoint.read_json(_CONFIG)
    old_names = checkpoint.read_json(_OLD_NAMES)
    # Where they differ, transformers takes the old file's only if the config is of its time too.
    is_old = "added_tokens_decoder" not in config
    files = [(_OLD_NAMES, old_names), (_CONFIG, config)]
    spellings: dict[str, str] = {}
    for source, values in reversed(files) if is_old else files:
        for name in values:
            spellings.pop(name, None)  # a null unsets it
        for name, value in _named_values(values).items():
            spellings[name] = parse_config(_SavedToken, value, f"{source}: {name}").content
    return spellings
