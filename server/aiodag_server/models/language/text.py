"""Turns tokens into pieces of text that hold whole characters and no part of a stop string."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from aiodag_server.stops import StopFilter

_PRIMER_TOKENS = 64
"""This many tokens of a prompt's end are decoded. Decoding all of a long one would hold up the other requests."""


class TextStream:
    def __init__(self, tokenizer: Any, prompt: list[int], stop: str | Sequence[str] | None) -> None:
        """`tokenizer` is a `tokenizers.Tokenizer`."""
        self._tokenizer = tokenizer
        self._stops = StopFilter(stop)
        self._undecoded: list[int] = []
        # Some tokenizers drop a text's leading space, which a continuation must keep. The decoder holds back
        # a prompt that ends like a broken character, though, and would then give it as output.
        # A primer that starts within a character, which is at most four tokens, can look like that too.
        ends = (prompt[-count:] for count in range(_PRIMER_TOKENS, _PRIMER_TOKENS + 4))
        primer = next((end for end in ends if not tokenizer.decode(end).endswith("\ufffd")), [])
        self._decoder = DecodeStream(ids=primer, skip_special_tokens=True)

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    def add(self, token: int) -> str:
        self._undecoded.append(token)
        if (text := self._decoder.step(self._tokenizer, token)) is None:
            return ""
        self._undecoded.clear()
        return self._stops.release(text)

    def finish(self) -> str:
        if self.stopped:
            return ""
        return self._stops.release(self._tokenizer.decode(self._undecoded)) + self._stops.held
