"""Turns generated tokens into text as they come, and finds stop strings in it."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Detokenizer:
    """It holds back an unfinished character, and text that may yet become a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        self._stream = DecodeStream(skip_special_tokens=True)
        self._ids: list[int] = []
        self._decoded_length = 0
        self._held = ""
        self.stopped = False

    def add(self, token_id: int) -> str:
        self._ids.append(token_id)
        return self._release(self._stream.step(self._tokenizer, token_id) or "")

    def finish(self) -> str:
        if self.stopped:
            return ""
        rest = self._tokenizer.decode(self._ids, skip_special_tokens=True)[self._decoded_length :]
        return self._release(rest) + self._held

    def _release(self, new: str) -> str:
        self._decoded_length += len(new)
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
