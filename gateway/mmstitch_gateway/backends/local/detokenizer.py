"""Turns generated tokens into text as they come, and finds stop strings in it."""

from collections.abc import Sequence

from tokenizers import Tokenizer


class Detokenizer:
    """The incremental decoder of one answer.

    It holds back an unfinished character, and text that may yet become a stop string.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str], skip_special_tokens: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        self._skipped_ids: set[int] = set()
        if skip_special_tokens:
            added = tokenizer.get_added_tokens_decoder()
            self._skipped_ids = {token_id for token_id, token in added.items() if token.special}
        self._prefix_ids: list[int] = []
        self._pending_ids: list[int] = []  # they do not make a whole character yet
        self._held_text = ""  # it may be the start of a stop string
        self.stop_found: str | None = None  # the stop string that ended the answer

    @property
    def stopped(self) -> bool:
        return self.stop_found is not None

    def add(self, token_id: int) -> str:
        """Take one token, and return the text that can now be sent."""
        if token_id in self._skipped_ids or self._tokenizer.id_to_token(token_id) is None:
            return ""
        self._pending_ids.append(token_id)
        new_text = self._decode_pending()
        if new_text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        # Decoders strip a text's first space, so later tokens are decoded behind a letter. Not
        # behind their true neighbours: one bad byte spoils a whole run of byte tokens, and with it
        # text that has been sent. (The library's DecodeStream raises then.)
        if not self._prefix_ids:
            self._prefix_ids = self._tokenizer.encode("a", add_special_tokens=False).ids
        self._pending_ids = []
        return self._release(new_text)

    def finish(self) -> str:
        """The text that is still held back when the answer ends."""
        if self.stopped:
            return ""
        released = self._release(self._decode_pending())
        return released + self._held_text

    def _decode_pending(self) -> str:
        prefix = self._decode(self._prefix_ids)
        whole = self._decode(self._prefix_ids + self._pending_ids)
        return whole[len(prefix) :]

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def _release(self, new_text: str) -> str:
        """The text up to a stop string, or up to what may become one."""
        text = self._held_text + new_text
        found = [stop for stop in self._stop if stop in text]
        if found:
            self.stop_found = min(found, key=text.index)
            self._held_text = ""
            return text[: text.index(self.stop_found)]
        end = self._partial_stop_start(text)
        self._held_text = text[end:]
        return text[:end]

    def _partial_stop_start(self, text: str) -> int:
        """Where the text's longest ending that begins a stop string starts, or else its length."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop):
                return start
        return len(text)
