"""Keeps an answer within a grammar, such as a JSON Schema's. llguidance says which tokens may come next."""

import itertools
import json
import re
from typing import Any

import aiodag

_MOST_CHARACTERS = 1 << 20
_ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""With free white space, a model can go on writing it until `max_tokens`."""
_PLACE = re.compile(r"^at \d+\(\d+\): |\n +\d+ \| .*", re.DOTALL)
"""llguidance names a place in the grammar, which the client has never seen."""
_JSON_PIECE = re.compile(r'"[^"]*"|[:,] |\w+|.', re.DOTALL)
"""llguidance never goes back within a literal. So a call that begins as JSON does must be cut up as JSON is."""


def json_rule(schema: dict[str, Any]) -> str:
    """A schema's own options are replaced, because with them it could be enforced only in part."""
    return f"%json {json.dumps(schema | {'x-guidance': _ON_ONE_LINE})}"


def schema_of(response_format: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return None for plain text."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema"}:
            raise aiodag.InvalidInputError("response_format.json_schema.schema: it is required, and must be an object")
    raise aiodag.InvalidInputError("response_format.type: it must be text, json_object or json_schema")


class Constraint:
    def __init__(self, field: str, matcher: Any) -> None:
        self._field, self._matcher = field, matcher
        self.advance([])

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher.is_stopped())

    def accepts(self, tokens: list[int]) -> bool:
        return bool(self._matcher.validate_tokens(tokens) == len(tokens))

    def advance(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)
        self.mask: bytes | None = None if self.is_complete else self._matcher.compute_bitmask()
        """It has a bit for every token, which is set if that token may come next."""
        problems = [self._matcher.get_error()] if self._matcher.is_error() else self._matcher.get_grammar_warnings()
        if problems:
            cause = " ".join(_PLACE.sub("", problems[0]).split())[:500]
            raise aiodag.InvalidInputError(f"{self._field}: the schema cannot be enforced: {cause}")


class Grammars:
    """Building it takes about a second, and so can a constraint. Both let other threads run."""

    def __init__(self, tokenizer: Any, vocabulary: int, ends: list[int]) -> None:
        import llguidance.hf

        self._library = llguidance
        try:
            self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), ends or None)
        except ValueError as error:
            raise aiodag.InvalidInputError(
                f"schemas, tools and logprobs need the bytes of each token, which this model's tokenizer lacks: {error}"
            ) from None

    def constraint(self, field: str, grammar: str) -> Constraint:
        """`grammar` is in llguidance's form of Lark."""
        if len(grammar) > _MOST_CHARACTERS:
            raise aiodag.InvalidInputError(f"{field}: it is larger than the limit of {_MOST_CHARACTERS} characters")
        limits = self._library.LLParserLimits(verbose_errors=False)
        return Constraint(field, self._library.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits))

    def literal(self, text: str) -> str:
        """Return the part of a rule that matches just this text, with its special tokens."""
        parts = []
        for is_special, run in itertools.groupby(self.encode(text), self._tokenizer.is_special_token):
            tokens = list(run)
            if is_special:
                parts += [f"<[{each}]>" for each in tokens]
            else:
                parts += map(json.dumps, _JSON_PIECE.findall(self.decode(tokens)))
        return " ".join(parts)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.tokenize_str(text, parse_special=True))

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode_str(tokens))

    def bytes_of(self, token: int) -> bytes:
        return bytes(self._tokenizer.decode_bytes([token]))
