"""Writes log probabilities as the OpenAI routes give them."""

from collections.abc import Callable
from typing import Any

from aiodag_server.models.language.batches import Pick


class Logprobs:
    def __init__(self, bytes_of: Callable[[int], bytes], alternatives: int, is_chat: bool, offset: int) -> None:
        """`offset` is where the first token starts, counted in the prompt's text with the answer after it."""
        self.alternatives = alternatives
        self._bytes_of, self._is_chat, self._offset = bytes_of, is_chat, offset

    def describe(self, picks: list[Pick]) -> dict[str, Any]:
        if self._is_chat:
            return {"content": list(map(self._for_chat, picks))}
        tops = list(map(self._by_text, picks))
        return self._for_completion([pick.token for pick in picks], [pick.logprob for pick in picks], tops)

    def _by_text(self, pick: Pick) -> dict[str, float]:
        """A completion's alternatives include the token itself. Of tokens with one text, the likeliest counts."""
        found: dict[str, float] = {}
        for token, logprob in [*pick.alternatives[: self.alternatives], (pick.token, pick.logprob)]:
            found.setdefault(self._text(token), logprob)
        return found

    def describe_first(self, token: int) -> dict[str, Any]:
        """Nothing comes before a prompt's first token, so it has no probability."""
        return self._for_completion([token], [None], [None])

    def _for_completion(self, tokens: list[int], logprobs: list[Any], tops: list[Any]) -> dict[str, Any]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._bytes_of(token))  # These begin characters.
        texts = list(map(self._text, tokens))
        return {"tokens": texts, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}

    def _for_chat(self, pick: Pick) -> dict[str, Any]:
        others = [self._entry(*each) for each in pick.alternatives[: self.alternatives]]
        return self._entry(pick.token, pick.logprob) | {"top_logprobs": others}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self._text(token), "logprob": logprob, "bytes": list(self._bytes_of(token))}

    def _text(self, token: int) -> str:
        """A token may hold only a part of a character."""
        return self._bytes_of(token).decode(errors="backslashreplace")
