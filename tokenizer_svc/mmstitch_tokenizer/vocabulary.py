"""A checkpoint's tokenizer, and the ways in which we encode text with it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache

from tokenizers import Tokenizer

from mmstitch.errors import InvalidRequestError, SetupError
from mmstitch.models.added_tokens import named_tokens
from mmstitch.models.checkpoint import Checkpoint
from mmstitch.models.mistral_split_pattern import check_split_pattern
from mmstitch.models.tokenizer_file import load_tokenizer
from mmstitch.settings import TextSettings
from mmstitch_tokenizer.escaping import TextSegment


class Vocabulary:
    """A checkpoint's text tokenizer. It can encode text with its added tokens or without them."""

    def __init__(self, checkpoint: Checkpoint, text: TextSettings) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = load_tokenizer(checkpoint, text.tokenizer_mode)
        check_split_pattern(self._tokenizer, checkpoint, text.fix_mistral_regex)
        # The same model without the added tokens, so that their spellings are plain text.
        self._plain = Tokenizer(self._tokenizer.model)
        self._plain.normalizer = self._tokenizer.normalizer
        self._plain.pre_tokenizer = self._tokenizer.pre_tokenizer

        self._added = self._tokenizer.get_added_tokens_decoder()
        self._added_ids: dict[str, int] = {t.content: i for i, t in self._added.items()}
        self.size: int = max(self._tokenizer.get_vocab_size(), max(self._added, default=0) + 1)
        self.config = checkpoint.read_json("tokenizer_config.json")
        self.config_file = checkpoint.config_file  # the model's, for messages
        self.named_tokens = named_tokens(checkpoint)
        # The BOS is whatever special tokens the tokenizer puts before a text. There may be none.
        probe = self._tokenizer.encode("a")
        self._bos: list[int] = probe.ids[: probe.special_tokens_mask.index(0)]

    def has_added(self, spelling: str) -> bool:
        return spelling in self._added_ids

    def added_id(self, spelling: str) -> int:
        if spelling not in self._added_ids:
            raise SetupError(
                f"neither tokenizer.json nor tokenizer_config.json has the added token {spelling!r}"
            )
        return self._added_ids[spelling]

    def require_named(self, spellings: Mapping[str, str]) -> None:
        """Raise SetupError if the config gives one of these names to another token."""
        for name, spelling in spellings.items():
            saved = self.named_tokens.get(name, spelling)
            if saved != spelling:
                raise SetupError(
                    f"tokenizer_config.json: {name}: it must be {spelling!r}, not {saved!r}"
                )

    def spelling(self, token_id: int) -> str | None:
        """How an added token is written. None for any other ID."""
        return self._added[token_id].content if token_id in self._added else None

    def configured_tokens(self) -> set[str | None]:
        """The tokens that the configs give a part, such as BOS, EOS and the placeholders."""
        spellings: set[str | None] = set(self.named_tokens.values())
        for key, token in self._ids_in_configs():
            if key.endswith(("_token_id", "_token_index")):
                spellings.add(self.spelling(token))
        return spellings

    def _ids_in_configs(self) -> Iterator[tuple[str, int]]:
        """Each integer in the model's configs, alone or in a list, with its key."""
        checkpoint = self._checkpoint
        text_config = checkpoint.section("text_config")
        for section in (checkpoint.config, text_config, checkpoint.generation_config):
            for key, value in section.items():
                values = value if isinstance(value, list) else [value]
                yield from ((key, item) for item in values if isinstance(item, int))

    def control_tokens(self, template: str) -> set[str]:
        """The added tokens that give a prompt its structure, and that a message may not write."""
        named: set[str | None] = set(self.named_tokens.values())
        named.update(self.config.get("chat_control_tokens") or ())
        # A token that ends generation need not be marked special, nor be in the template.
        ends = (token for key, token in self._ids_in_configs() if key == "eos_token_id")
        named.update(map(self.spelling, ends))
        return {
            token.content
            for token in self._added.values()
            if token.special
            or token.content in named
            or (token.content in template and not token.content.isspace())
        }

    def encode(self, segments: Iterable[TextSegment]) -> list[int]:
        """The IDs of a text, without BOS. Typed control tokens are spelled out."""
        ids: list[int] = []
        continuation = cache(_encode_continuation)  # typed tokens can repeat by the thousand
        for index, segment in enumerate(segments):
            tokenizer = self._plain if segment.is_escaped else self._tokenizer
            encode = _encode if index == 0 else continuation
            ids += encode(tokenizer, segment.text)
        return ids

    def encode_plain(self, text: str) -> list[int]:
        """The IDs of a text in which no added token is recognised."""
        return _encode(self._plain, text)

    def encode_as_is(self, text: str, add_special_tokens: bool) -> list[int]:
        """The IDs that the tokenizer itself gives: every added token in the text is recognised."""
        return _encode(self._tokenizer, text, add_special_tokens)

    def check_ids(self, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self.size:
                raise InvalidRequestError(
                    f"token ID {token} is outside the vocabulary of {self.size}"
                )

    def tokens(self, ids: Iterable[int]) -> list[str]:
        """Each token as the vocabulary spells it. An ID in a gap of the vocabulary has no text."""
        return [self._tokenizer.id_to_token(token) or "" for token in ids]

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def double_bos(self, segments: Sequence[TextSegment]) -> list[TextSegment]:
        """Write a second BOS before a text that starts with one. `with_bos` sees to the others."""
        bos = "".join(self.tokens(self._bos))
        first, *rest = segments
        return [TextSegment(bos + first.text) if first.text.startswith(bos) else first, *rest]

    def with_bos(self, ids: list[int]) -> list[int]:
        """Prepend the tokenizer's BOS, unless the IDs start with it already."""
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    try:
        # Of the encoding methods, the batch ones release the GIL.
        (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    except TypeError:
        raise InvalidRequestError("the prompt holds half of a surrogate pair") from None
    return list(encoding.ids)


def _encode_continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """The IDs of a text that continues another."""
    # SentencePiece puts a space before each text. A newline takes that space with it when it is
    # dropped; where it merges with the text instead, the vocabulary is of the kind that adds none.
    newline = _encode(tokenizer, "\n")
    ids = _encode(tokenizer, f"\n{text}")
    if ids[: len(newline)] == newline:
        return ids[len(newline) :]
    return _encode(tokenizer, text)
