"""Decodes JSON and MessagePack, within the limits on nesting, on containers and on tensors."""

import codecs
import gc
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from aiodag.client import wire
from aiodag_server.http.offloading import is_offloaded, pause, slices
from aiodag_server.http.payloads import large_json, large_msgpack
from aiodag_server.http.payloads.formats import JSON
from aiodag_server.http.problems import Problem

_CONTAINERS = frozenset((list, dict, tuple))
_LISTS_PER_ELEMENT = 8
_SPARE_LISTS = 1 << 20
_SMALL_BYTES = 4096

_decode_json = msgspec.json.Decoder().decode


class _Allowance:
    """This counts how much one body may still use. A body can hold millions of tensors or of empty arrays."""

    def __init__(self, containers: int) -> None:
        self.containers = containers
        self.spare_lists = _SPARE_LISTS


class Decoder:
    def __init__(self, max_nesting: int, max_tensor_bytes: int, max_containers: int, max_pixels: int = 0) -> None:
        self.max_pixels = max_pixels
        self._max_nesting = max_nesting
        self._max_tensor_bytes = max_tensor_bytes
        self._max_containers = max_containers
        self._allowance = _Allowance(0)
        """This one belongs to the MessagePack body that is being decoded on the loop."""
        self._decode_msgpack = msgspec.msgpack.Decoder(
            ext_hook=lambda code, data: self._decode_extension(self._allowance, code, data)
        ).decode

    def decode(self, body: bytes, media_type: str) -> Any:
        try:
            if len(body) > _SMALL_BYTES and is_offloaded():
                return self._large_json(body) if media_type == JSON else self._large_msgpack(body)
            if media_type == JSON:
                value = _decode_json(body.decode().removeprefix("\ufeff"))
            else:
                self._allowance.spare_lists = _SPARE_LISTS
                value = self._decode_msgpack(body)
            # Each container takes a byte, which in JSON is a bracket. Counting brackets pays only in a short text.
            is_short_json = media_type == JSON and len(body) <= _SMALL_BYTES
            most_containers = body.count(b"[") + body.count(b"{") if is_short_json else len(body)
            if most_containers > self._max_nesting or most_containers > self._max_containers:
                self.check_nesting(value)
            return value
        except RecursionError:
            raise self._too_deep() from None
        except MemoryError:
            raise Problem(413, "once decoded, the body does not fit the server's memory") from None
        except UnicodeDecodeError as error:
            raise Problem(400, f"the body's text is not UTF-8: {error}") from None
        except (msgspec.MsgspecError, ValueError, TypeError, RuntimeError, OverflowError) as error:
            name = "JSON" if media_type == JSON else "MessagePack"
            raise Problem(400, f"the body cannot be read as {name}: {error}") from None

    def _large_json(self, body: bytes) -> Any:
        """The whole text is cut and counted first, so that nothing is built of a body that is refused."""
        pieces, count = [], 0
        for piece in large_json.cut(body, len(codecs.BOM_UTF8) * body.startswith(codecs.BOM_UTF8), self._max_nesting):
            pieces.append(piece)
            if (count := count + piece.containers) > self._max_containers:
                raise self._too_many()
        return large_json.decode(body, pieces, self.check_nesting)

    def _large_msgpack(self, body: bytes) -> Any:
        allowance = _Allowance(self._max_containers)

        def count(container: Any) -> Any:
            allowance.containers -= 1
            if allowance.containers < 0:
                raise self._too_many()
            pause()
            return container

        value = large_msgpack.decode(
            body, lambda code, data: count(self._decode_extension(allowance, code, data)), count
        )
        contents: Iterable[Any] = [value]
        for _ in range(self._max_nesting + 1):
            if not (level := [each for some in slices(contents) for each in some if type(each) in _CONTAINERS]):
                return value
            contents = itertools.chain.from_iterable(each.values() if type(each) is dict else each for each in level)
        raise self._too_deep()

    def check_nesting(self, value: Any) -> None:
        level, depth, count = [value] if type(value) in _CONTAINERS else [], 0, 0
        while level:
            if (depth := depth + 1) > self._max_nesting:
                raise self._too_deep()
            if (count := count + len(level)) > self._max_containers:
                raise self._too_many()
            # It gathers the contents of a whole level in one call.
            level = [each for each in gc.get_referents(*level) if type(each) in _CONTAINERS]

    def check_size(self, tensor_bytes: int) -> None:
        if tensor_bytes > self._max_tensor_bytes:
            limit = self._max_tensor_bytes
            raise Problem(413, f"a tensor of {tensor_bytes} bytes is larger than the limit of {limit} bytes")

    def _decode_extension(self, allowance: _Allowance, code: int, data: Any) -> Any:
        tensor = wire.decode_extension(code, data, self.check_size)
        allowance.spare_lists -= check_shape(tensor.shape, allowance.spare_lists)
        return tensor

    def _too_many(self) -> Problem:
        limit = self._max_containers
        return Problem(413, f"the body holds more than {limit} arrays and objects: send large arrays in binary")

    def _too_deep(self) -> Problem:
        return Problem(400, f"the input is nested too deeply: the limit is {self._max_nesting} levels")


def check_shape(shape: Sequence[int], spare_lists: int = _SPARE_LISTS) -> int:
    """Refuse a shape such as [2**30, 0], which takes no bytes until it is written as nested lists.

    Return how many of the spare lists the shape takes.
    """
    *rows, elements = itertools.accumulate(shape, operator.mul, initial=1)
    excess = max(0, sum(rows) - _LISTS_PER_ELEMENT * elements)
    if excess > spare_lists:
        raise ValueError(f"the shape {list(shape)} is too large: it has far more rows than elements")
    return excess
