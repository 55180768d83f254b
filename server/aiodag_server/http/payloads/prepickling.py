"""Pickles a large argument ahead of its request, in steps. `dag.execute` then only has bytes to copy."""

import pickle
from typing import Any

from aiodag_server.http.offloading import pause
from aiodag_server.http.payloads import encoding


class _Pickled:
    """An actor that unpickles this gets the value that it holds."""

    def __init__(self, data: bytearray) -> None:
        self._data = data
        self._value: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.PickleBuffer(self._data),)

    def __getitem__(self, key: Any) -> Any:
        """A graph that picks a part of its input calls this."""
        if self._value is None:
            self._value = pickle.loads(self._data)
        return self._value[key]


class _PlainPickler(pickle.Pickler):
    def __init__(self) -> None:
        self.data = bytearray()
        super().__init__(_Pausing(self.data), pickle.HIGHEST_PROTOCOL)
        self.fast = True  # A decoded body has no cycles, and a memo of millions of lists is slow to grow and to free.

    def reducer_override(self, value: Any) -> Any:
        if hasattr(value, "dtype") or getattr(value, "__module__", None) == "__main__":
            raise pickle.PicklingError("the runtime has its own ways with arrays, tensors and a script's classes")
        return NotImplemented


class _Pausing:
    def __init__(self, data: bytearray) -> None:
        self._data = data

    def write(self, frame: bytes) -> None:
        self._data += frame
        pause()


def prepickled(value: Any) -> Any:
    """Return `value` in pickled form if it is made of very many objects. Any other value is returned as it is."""
    if isinstance(value, str | bytes) or not encoding.is_heavy(value, array_cost=0):
        return value
    pickler = _PlainPickler()
    try:
        pickler.dump(value)
    except Exception:  # `dag.execute` then pickles it, or says why it cannot.
        return value
    return _Pickled(pickler.data)
