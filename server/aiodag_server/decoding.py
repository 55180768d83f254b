"""From JSON or MessagePack to values, within the limits on nesting and on tensors."""

import gc
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import msgspec

from aiodag.client import wire
from aiodag_server.formats import JSON
from aiodag_server.problems import Problem

_CONTAINERS = frozenset((list, dict, tuple))
_LISTS_PER_ELEMENT = 8
_SPARE_LISTS = 1 << 20

_decode_json = msgspec.json.Decoder().decode


class Decoder:
    def __init__(self, max_nesting: int, max_tensor_bytes: int) -> None:
        self._max_nesting = max_nesting
        self._max_tensor_bytes = max_tensor_bytes
        self._decode_msgpack = msgspec.msgpack.Decoder(ext_hook=self._decode_extension).decode
        self._spare_lists = _SPARE_LISTS

    def decode(self, body: bytes, media_type: str) -> Any:
        try:
            if media_type == JSON:
                value = _decode_json(body.decode().removeprefix("\ufeff"))
            else:
                self._spare_lists = _SPARE_LISTS
                value = self._decode_msgpack(body)
            if len(body) > self._max_nesting:  # Each level takes a byte.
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

    def check_nesting(self, value: Any) -> None:
        level, depth = [value] if type(value) in _CONTAINERS else [], 0
        while level:
            if (depth := depth + 1) > self._max_nesting:
                raise self._too_deep()
            # It gathers the contents of a whole level in one call.
            level = [each for each in gc.get_referents(*level) if type(each) in _CONTAINERS]

    def check_size(self, tensor_bytes: int) -> None:
        if tensor_bytes > self._max_tensor_bytes:
            limit = self._max_tensor_bytes
            raise Problem(413, f"a tensor of {tensor_bytes} bytes is larger than the limit of {limit} bytes")

    def _decode_extension(self, code: int, data: memoryview) -> Any:
        tensor = wire.decode_extension(code, data, self.check_size)
        # One allowance for the whole body, which can hold millions of tensors.
        self._spare_lists -= check_shape(tensor.shape, self._spare_lists)
        return tensor

    def _too_deep(self) -> Problem:
        return Problem(400, f"the input is nested too deeply: the limit is {self._max_nesting} levels")


def check_shape(shape: Sequence[int], spare_lists: int = _SPARE_LISTS) -> int:
    """Refuses a shape such as [2**30, 0], which takes no bytes until it is written as nested lists.

    Gives how many of the spare lists it takes.
    """
    *rows, elements = itertools.accumulate(shape, operator.mul, initial=1)
    excess = max(0, sum(rows) - _LISTS_PER_ELEMENT * elements)
    if excess > spare_lists:
        raise ValueError(f"the shape {list(shape)} is too large: it has far more rows than elements")
    return excess
