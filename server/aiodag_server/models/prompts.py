"""From a prompt or a conversation to tokens that fit a model."""

import asyncio
from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoTokenizer

import aiodag

_LONG_PROMPT = 2000
"""From this many characters, tokenizing would hold up the other requests."""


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

    async def from_prompt(self, prompt: str | list[int]) -> list[int]:
        return self._checked(
            "prompt", await self._encode("prompt", prompt, True) if isinstance(prompt, str) else prompt
        )

    async def from_messages(self, messages: list[dict[str, str]]) -> list[int]:
        if not self.tokenizer.chat_template:
            raise aiodag.InvalidInputError("messages: this model has no chat template, so it takes only a prompt")
        try:
            text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except (jinja2.TemplateError, TypeError, ValueError, IndexError) as error:
            raise aiodag.InvalidInputError(f"messages: the model's chat template refuses them: {error}") from None
        return self._checked("messages", await self._encode("messages", text, False))

    async def _encode(self, field: str, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > self._most_characters:
            raise aiodag.InvalidInputError(
                f"{field}: too long at {len(text)} characters; the model's context is {self.context} tokens"
            )

        def encode() -> list[int]:
            return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

        return encode() if len(text) < _LONG_PROMPT else await asyncio.to_thread(encode)

    def _checked(self, field: str, tokens: list[int]) -> list[int]:
        """A token that the model lacks would fail every request in its batch."""
        if not tokens:
            raise aiodag.InvalidInputError(f"{field}: it is empty, and the model needs a token to continue from")
        if not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            raise aiodag.InvalidInputError(f"{field}: the model's tokens are 0 to {self._vocabulary - 1}")
        return tokens
