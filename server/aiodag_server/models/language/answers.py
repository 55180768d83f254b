"""Turns a request's tokens into its answer, and says which tokens may come next."""

import secrets
import string
from collections.abc import Collection
from typing import Any

from aiodag_server.models.language.grammars import Constraint, Grammars
from aiodag_server.models.language.text import TextStream
from aiodag_server.models.language.tools import CallFormat
from aiodag_server.stops import StopFilter


class Answer:
    """This answer is text, which may have to follow a grammar."""

    def __init__(self, text: TextStream, ends: Collection[int], constraint: Constraint | None = None) -> None:
        self._text, self._ends, self._constraint = text, ends, constraint
        self._has_met_an_end = False

    @property
    def mask(self) -> bytes | None:
        return None if self._constraint is None else self._constraint.mask

    @property
    def is_complete(self) -> bool:
        is_matched = self._constraint is not None and self._constraint.is_complete
        return self._has_met_an_end or self._text.stopped or is_matched

    @property
    def finish_reason(self) -> str:
        return "stop" if self.is_complete else "length"

    def add(self, token: int) -> str:
        """Return the text that is now certain."""
        self._advance(token)
        return self._text.add(token)

    def _advance(self, token: int) -> None:
        self._has_met_an_end = token in self._ends
        if self._constraint is not None:
            self._constraint.advance([token])

    def finish(self) -> list[Any]:
        """Return its last items."""
        return list(filter(None, [self._text.finish()]))


class CallingAnswer(Answer):
    """This answer may hold tool calls. From their start on, it follows their grammar and is held until its end."""

    def __init__(
        self,
        text: TextStream,
        ends: Collection[int],
        constraint: Constraint,
        grammars: Grammars,
        form: CallFormat,
        names: list[str],
        starts_free: bool,
        may_be_json: bool,
    ) -> None:
        """If it `starts_free`, it is plain text until the model begins a call. Else it `may_be_json` instead."""
        super().__init__(text, ends, None if starts_free else constraint)
        self._for_calls, self._grammars, self._form, self._names = constraint, grammars, form, names
        self._marker = grammars.encode(form.marker)
        self._starts = form.starts(names)
        self._before_calls = StopFilter(self._starts)
        self._held: list[int] = []
        self._may_be_json, self._has_calls = may_be_json, False

    @property
    def finish_reason(self) -> str:
        return "tool_calls" if self._has_calls and self.is_complete else super().finish_reason

    def add(self, token: int) -> str:
        self._advance(token)
        if self._constraint is not None:
            self._held += [] if token in self._ends else [token]
            return ""
        if [token] == self._marker:  # It may be a special token, which the text leaves out.
            before = self._before_calls.release(self._text.finish()) + self._before_calls.held
            self._begin_calls([token])
            return before
        piece = self._before_calls.release(self._text.add(token))
        if self._before_calls.stopped:
            rest, self._before_calls = self._before_calls.rest, StopFilter(self._starts)
            if not self._for_calls.accepts(tokens := self._grammars.encode(self._form.in_its_own_words(rest))):
                return piece + rest
            self._begin_calls(tokens)
        return piece

    def _begin_calls(self, tokens: list[int]) -> None:
        self._constraint, self._held = self._for_calls, tokens
        self._constraint.advance(tokens)

    def finish(self) -> list[Any]:
        if self._constraint is None:
            return list(filter(None, [self._before_calls.held + self._text.finish()]))
        text = self._grammars.decode(self._held)
        if not (calls := self._form.parse(text, self._names)):
            return [text] if text and self._may_be_json else []  # Otherwise it was cut off before a call's name.
        self._has_calls = True
        functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
        return [{"tool_calls": [{"id": _call_id(), "type": "function", "function": each} for each in functions]}]


def _call_id() -> str:
    """Some chat templates take only an id of nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
