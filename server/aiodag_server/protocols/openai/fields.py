"""Turns a request's fields into a graph's keywords. Each goes to the input of its name, if the graph has one."""

import logging
from typing import Any

from aiodag_server.http.problems import Problem
from aiodag_server.http.served import ServedGraph
from aiodag_server.protocols.base import without_nulls
from aiodag_server.protocols.openai import shapes

logger = logging.getLogger("aiodag.server")

_PREFERENCES = (
    *("temperature", "top_p", "seed", "presence_penalty", "frequency_penalty"),
    *("top_k", "min_p", "repetition_penalty", "parallel_tool_calls"),
)
"""An answer that ignores these is still one that could have been asked for."""

_DEMANDS: dict[str, tuple[Any, ...]] = {
    "max_completion_tokens": (),
    "max_tokens": (),
    "ignore_eos": (False,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "best_of": (0, 1),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": ([], ["text"]),
    "audio": (),
    "moderation": (),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "web_search_options": (),
}
"""These fields demand a form of answer. Each is listed with the values that demand nothing."""

_STANDARD = {*_PREFERENCES, *_DEMANDS, "model", "messages", "prompt", "n", "stop", "stream", "dimensions"}
_LIMITS = ("max_completion_tokens", "max_tokens")
_TOOL_CHOICES = {"tools": "tool_choice", "functions": "function_call"}


class Fields:
    def __init__(self, served: ServedGraph) -> None:
        self.served = served
        self._warned: set[str] = set()

    def keywords(self, body: dict[str, Any]) -> dict[str, Any]:
        """Raises for a demand that the graph has no input for."""
        inputs, given = self.served.keywords, without_nulls(body)
        keywords = {name: given[name] for name in inputs & given.keys()}
        keywords |= dict.fromkeys(self._meant_nulls(body))
        met = set(inputs)
        if limits := [given[name] for name in _LIMITS if name in given]:
            taken = inputs.intersection(_LIMITS)
            keywords |= {name: given.get(name, limits[0]) if len(taken) > 1 else limits[0] for name in taken}
            met.update(_LIMITS if taken else ())
        for tools, choice in _TOOL_CHOICES.items():
            if given.get(choice) == "none":
                met.add(tools)
                if tools in keywords and choice not in inputs:
                    keywords[tools] = []  # It has no other way to learn that it may call none.
        if given.get("best_of") == given.get("n"):
            met.add("best_of")
        for name, harmless in _DEMANDS.items():
            # By type too, because `logprobs: 0` asks for those of the chosen tokens.
            if name in given.keys() - met and not any(_same(given[name], each) for each in harmless):
                raise Problem(400, f"{name}: this model does not support it, because it has no input of that name")
        for name in _PREFERENCES:
            if name in given and name not in inputs:
                self.warn_unused(name)
        return keywords

    def _meant_nulls(self, body: dict[str, Any]) -> list[str]:
        """A null means unset, but not for a required input, or for one of the graph's own that names None."""
        return [
            each.keyword
            for each in self.served.dag.plan.inputs
            if each.keyword in body
            and body[each.keyword] is None
            and (each.required or (each.keyword not in _STANDARD and shapes.names(self.schema(each.name), type(None))))
        ]

    def schema(self, keyword: str) -> shapes.Schema:
        return self.served.arguments.schemas[keyword]

    def checked(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Return the keywords, converted to the inputs' annotations."""
        for each in self.served.dag.plan.inputs:
            if each.required and each.keyword is not None and each.keyword not in keywords:
                raise Problem(400, f"{each.keyword}: this model requires it")
        return self.served.arguments.checked([], keywords)[1]

    def extended(self, reply: dict[str, Any], further: dict[str, Any]) -> dict[str, Any]:
        """Add the graph's further fields, except those that clients read as the API's own."""
        if not further:
            return reply
        taken = further.keys() & {*reply, "usage", "error"}
        for name in taken:
            self.warn_once(f"the result's key {name} is left out, because the OpenAI API has a field of that name")
        return reply | {name: value for name, value in further.items() if name not in taken}

    def warn_unused(self, name: str) -> None:
        self.warn_once(f"the field {name} is unused, because the graph has no input of that name")

    def warn_once(self, message: str) -> None:
        """`message` must hold nothing that a request can vary freely, because it is remembered."""
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s: %s", self.served.name, message)


def _same(value: Any, other: Any) -> bool:
    return type(value) is type(other) and bool(value == other)
