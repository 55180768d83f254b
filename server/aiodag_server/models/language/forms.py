"""Works out the form that a request demands of its answer: plain text, JSON or tool calls."""

import asyncio
import functools
import threading
from collections.abc import Collection
from typing import Any

import aiodag
from aiodag_server.models.language import tools
from aiodag_server.models.language.answers import Answer, CallingAnswer
from aiodag_server.models.language.grammars import Grammars, json_rule
from aiodag_server.models.language.prompts import Prompts
from aiodag_server.models.language.text import TextStream


class Forms:
    def __init__(self, prompts: Prompts, vocabulary: int, ends: list[int]) -> None:
        self._prompts, self._vocabulary, self._ends = prompts, vocabulary, ends
        self._grammars: Grammars | None = None
        self._building = threading.Lock()

    async def grammars(self) -> Grammars:
        """They are built for the first request that needs them."""
        return self._grammars or await asyncio.to_thread(self._build_grammars)

    def _build_grammars(self) -> Grammars:
        with self._building:
            self._grammars = self._grammars or Grammars(self._prompts.tokenizer, self._vocabulary, self._ends)
            return self._grammars

    @functools.cached_property
    def _own_format(self) -> tools.CallFormat | None:
        if not self._prompts.shows_tools:
            return None
        ends = [self._prompts.tokenizer.decode([each]) for each in self._ends]
        return tools.find_format(self._prompts.try_template, ends)

    async def answer(
        self,
        text: TextStream,
        ends: Collection[int],
        schema: dict[str, Any] | None,
        functions: list[tools.Function],
        must_call: bool,
        allows_several: bool,
    ) -> Answer:
        if not functions and schema is None:
            return Answer(text, ends)
        if functions and not must_call and self._own_format is None:
            raise aiodag.InvalidInputError(
                "tool_choice: auto needs a chat template that has tools and writes their calls as JSON, "
                "and this model's does not. Set tool_choice to required, or name a function"
            )
        grammars, form = await self.grammars(), self._own_format or tools.CallFormat()

        def build() -> Answer:
            content = "" if schema is None else f"content: {json_rule(schema)}"
            if schema is not None:  # By itself first, so that a refusal names the right field.
                constraint = grammars.constraint("response_format", f"start: content\n{content}")
                if not functions:
                    return Answer(text, self._ends, constraint)
            may_be_json, starts_free = bool(content) and not must_call, not (content or must_call)
            start = f"start: calls | content\n{content}" if may_be_json else "start: calls"
            calls = form.grammar(grammars.literal, functions, allows_several)
            constraint, names = grammars.constraint("tools", f"{start}\n{calls}"), [each["name"] for each in functions]
            return CallingAnswer(text, self._ends, constraint, grammars, form, names, starts_free, may_be_json)

        return await asyncio.to_thread(build)
