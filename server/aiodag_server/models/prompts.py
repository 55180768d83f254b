"""Turns a prompt or a conversation into tokens that fit a model."""

import asyncio
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoTokenizer

import aiodag

_LONG_PROMPT = 2000
"""From this many characters, tokenizing would hold up the other requests."""
_MESSAGE_CHARACTERS = 20
"""A message takes a template about as long as so many characters take the tokenizer."""
_CHARACTERS_AT_ONCE = 1 << 16
"""A tokenizer needs some hundred bytes for each."""


def load_tokenizer(folder: Path) -> Any:
    try:
        return AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise aiodag.GraphError(f"the tokenizer in {folder} cannot be loaded: {error}") from None


class Prompts:
    def __init__(self, folder: Path, context: int, vocabulary: int) -> None:
        self.tokenizer = load_tokenizer(folder)
        self.context = context
        self._vocabulary = vocabulary
        self._most_characters = context * max(map(len, self.tokenizer.get_vocab()))
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        sample = self.tokenizer.encode("a , b .", add_special_tokens=False)
        if backend is None or backend.decode(sample, skip_special_tokens=False) != self.tokenizer.decode(sample):
            raise aiodag.GraphError(
                f"{folder} is not supported: its tokenizer cannot decode a text in pieces, "
                "because it is not one of the tokenizers library, or it sets clean_up_tokenization_spaces"
            )

    async def from_prompt(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            prompt = await self._run("prompt", len(prompt), 0, functools.partial(self._encode, "prompt", prompt, True))
        start = self.tokenizer.bos_token_id
        return self._checked("prompt", prompt or ([] if start is None else [start]))

    async def from_messages(self, messages: list[dict[str, str]]) -> list[int]:
        if not self.tokenizer.chat_template:
            raise aiodag.InvalidInputError("messages: this model has no chat template, so it takes only a prompt")
        for index, message in enumerate(messages):
            # A template would write nothing in its place.
            if missing := {"role", "content"} - message.keys():
                raise aiodag.InvalidInputError(f"messages[{index}].{min(missing)}: it is required")

        def encode() -> list[int]:
            try:
                text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            except (jinja2.TemplateError, TypeError, ValueError, IndexError) as error:
                raise aiodag.InvalidInputError(f"messages: the model's chat template refuses them: {error}") from None
            return self._encode("messages", text, False)

        characters = sum(len(value) for message in messages for value in message.values())
        return self._checked("messages", await self._run("messages", characters, len(messages), encode))

    async def _run(self, field: str, characters: int, messages: int, encode: Callable[[], list[int]]) -> list[int]:
        if characters > self._most_characters:
            raise self._too_long(field, f"{characters} characters")
        is_short = characters + messages * _MESSAGE_CHARACTERS < _LONG_PROMPT
        return encode() if is_short else await asyncio.to_thread(encode)

    def _encode(self, field: str, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > _CHARACTERS_AT_ONCE:
            # In parts first, to stop early at one that cannot fit. A cut adds a few tokens, never as many again.
            count = 0
            for start in range(0, len(text), _CHARACTERS_AT_ONCE):
                count += len(self.tokenizer.encode(text[start : start + _CHARACTERS_AT_ONCE], verbose=False))
                if count > 2 * self.context:
                    raise self._too_long(field, f"{len(text)} characters")
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _too_long(self, field: str, length: str) -> aiodag.InvalidInputError:
        return aiodag.InvalidInputError(f"{field}: too long at {length}; the model's context is {self.context} tokens")

    def _checked(self, field: str, tokens: list[int]) -> list[int]:
        """A token that the model lacks would fail every request in its batch."""
        if not tokens:
            raise aiodag.InvalidInputError(f"{field}: it is empty, and the model needs a token to continue from")
        if len(tokens) > self.context:
            raise self._too_long(field, f"{len(tokens)} tokens")
        if not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            raise aiodag.InvalidInputError(f"{field}: the model's tokens are 0 to {self._vocabulary - 1}")
        return tokens
