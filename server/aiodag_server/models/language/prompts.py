"""Turns a prompt or a conversation into tokens that fit a model."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

import aiodag
from aiodag_server.models.checkpoints import load_tokenizer
from aiodag_server.models.language import tools

_LONG_PROMPT = 2000
"""From this many characters, tokenizing would hold up the other requests."""
_MESSAGE_CHARACTERS = 20
"""A message takes a template about as long as so many characters take the tokenizer."""
_CHARACTERS_AT_ONCE = 1 << 16
"""A tokenizer needs some hundred bytes of memory for each character."""
_TEMPLATE_OPTIONS = {"add_generation_prompt", "continue_final_message", "documents"}
"""A request may set these arguments of `apply_chat_template`. The others would replace the template or its result."""
_TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError)


class Prompts:
    def __init__(self, folder: Path, context: int, vocabulary: int) -> None:
        self.tokenizer = load_tokenizer(folder)
        self.context = context
        self._vocabulary = vocabulary
        self._reserved = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys() - _TEMPLATE_OPTIONS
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

    @functools.cached_property
    def shows_tools(self) -> bool:
        return tools.shows_tools(self.try_template)

    def try_template(self, messages: list[dict[str, Any]], offered: list[Any]) -> str | None:
        try:
            return str(self.tokenizer.apply_chat_template(messages, tools=offered, tokenize=False))
        except _TEMPLATE_ERRORS:
            return None

    async def from_messages(
        self, messages: list[dict[str, Any]], functions: list[tools.Function], variables: dict[str, Any]
    ) -> list[int]:
        """`variables` are for the chat template."""
        if not self.tokenizer.chat_template:
            raise aiodag.InvalidInputError("messages: this model has no chat template, so it takes only a prompt")
        for name in variables.keys() & self._reserved:
            raise aiodag.InvalidInputError(f"chat_template_kwargs: {name} is not a variable of the template")
        for index, message in enumerate(messages):
            _check_message(index, message)
        has_calls = any("tool_calls" in message for message in messages)

        def encode() -> list[int]:
            said, options = messages, {"add_generation_prompt": not variables.get("continue_final_message")} | variables
            if functions or has_calls:
                said = tools.with_parsed_calls(messages)
                if not self.shows_tools:
                    said = tools.in_plain_words(said, functions)
                elif functions:
                    options["tools"] = [{"type": "function", "function": each} for each in functions]
            try:
                text = self.tokenizer.apply_chat_template(said, tokenize=False, **options)
            except _TEMPLATE_ERRORS as error:
                raise aiodag.InvalidInputError(f"messages: the model's chat template refuses them: {error}") from None
            return self._encode("messages", text, False)

        characters = sum(len(value or "") for message in messages for value in message.values())
        # The size of the nested values is not known, so they count as long.
        count = _LONG_PROMPT if functions or has_calls or variables else len(messages)
        return self._checked("messages", await self._run("messages", characters, count, encode))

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


def _check_message(index: int, message: dict[str, Any]) -> None:
    """A template would write nothing in the place of a missing field, and a list as Python shows it."""
    for name in ("content", "role"):
        if message.get(name) is None and not (name == "content" and message.get("tool_calls")):
            raise aiodag.InvalidInputError(f"messages[{index}].{name}: it is required")
        if isinstance(message.get(name), list):
            raise aiodag.InvalidInputError(f"messages[{index}].{name}: this model takes only text in its messages")
