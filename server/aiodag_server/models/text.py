"""From tokens to pieces of text that hold whole characters and no part of a stop string."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream


class TextStream:
    def __init__(self, tokenizer: Any, prompt: list[int], stops: Sequence[str]) -> None:
        """`tokenizer` is a `tokenizers.Tokenizer`."""
        self._tokenizer = tokenizer
        self._stops = stops
        self._held = ""
        self._undecoded: list[int] = []
        self.stopped = False
        # Some tokenizers drop a text's leading space, which a continuation must keep. The decoder holds back
        # a prompt that ends like a broken character, though, and would then give it as output.
        primer = [] if tokenizer.decode(prompt).endswith("\ufffd") else prompt
        self._decoder = DecodeStream(ids=primer, skip_special_tokens=True)

    def add(self, token: int) -> str:
        self._undecoded.append(token)
        if (text := self._decoder.step(self._tokenizer, token)) is None:
            return ""
        self._undecoded.clear()
        return self._release(text)

    def finish(self) -> str:
        if self.stopped:
            return ""
        return self._release(self._tokenizer.decode(self._undecoded)) + self._held

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        could_begin_a_stop = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = next(could_begin_a_stop, len(text))
        self._held = text[cut:]
        return text[:cut]
