"""Turns generated tokens into text as they come, and finds stop strings in it."""

from collections.abc import Sequence

from tokenizers import Tokenizer


class Detokenizer:
    """It holds back an unfinished character, and text that may yet become a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str], skip_special_tokens: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        added = tokenizer.get_added_tokens_decoder().items()
        self._skipped = {i for i, token in added if token.special and skip_special_tokens}
        self._lead: list[int] = []
        self._pending: list[int] = []
        self._held = ""
        self.stopped = False

    def add(self, token_id: int) -> str:
        if token_id in self._skipped or self._tokenizer.id_to_token(token_id) is None:
            return ""
        self._pending.append(token_id)
        if (new := self._decode_pending()).endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        # Decoders strip a text's first space, so later tokens are decoded behind a letter. Not
        # behind their true neighbours: one bad byte spoils a whole run of byte tokens, and with it
        # text that has been sent. (The library's DecodeStream raises then.)
        self._lead = self._lead or self._tokenizer.encode("a", add_special_tokens=False).ids
        self._pending = []
        return self._release(new)

    def finish(self) -> str:
        return "" if self.stopped else self._release(self._decode_pending()) + self._held

    def _decode_pending(self) -> str:
        lead, whole = (
            self._tokenizer.decode(ids, skip_special_tokens=False)
            for ids in (self._lead, self._lead + self._pending)
        )
        return str(whole[len(lead) :])

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [index for stop in self._stop if (index := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        end = next(
            (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stop)),
            len(text),
        )
        self._held = text[end:]
        return text[:end]
