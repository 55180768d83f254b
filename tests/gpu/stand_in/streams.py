"""Devices, streams and events."""

import contextlib
import os
import queue
import threading
import time
from types import SimpleNamespace

import torch

_CYCLES_A_SECOND = 1.5e9

_thread = threading.local()
_streams = []
_default_streams = {}
_contexts = set()
_errors = []


def names():
    return list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))


def index_of(device=None):
    if not isinstance(device, int | None):
        device = torch.device(device).index
    index = getattr(_thread, "device", 0) if device is None else device
    if index >= len(names()):
        raise RuntimeError(f"CUDA error: invalid device ordinal {index}")
    return index


def check():
    if _errors:
        raise RuntimeError(f"CUDA error: device-side assert triggered\n{_errors[0]}")


class Event:
    def __init__(self):
        self.ended = threading.Event()

    def query(self):
        check()
        return self.ended.is_set()

    def synchronize(self):
        _contexts.add(index_of())
        self.ended.wait()
        check()


class Stream:
    def __init__(self, device=None, priority=0):
        _contexts.add(index := index_of(device))
        self.index = index
        self._kernels = queue.SimpleQueue()
        self._last = Event()
        self._last.ended.set()
        self._lock = threading.Lock()
        _streams.append(self)
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def is_default(self):
        return self is _default_streams.get(self.index)

    def _run(self):
        while True:
            kernel, event = self._kernels.get()
            try:
                if not _errors:
                    with torch.inference_mode():
                        kernel()
            except Exception as error:
                _errors.append(error)
            event.ended.set()
            del kernel

    def launch(self, kernel):
        check()
        with self._lock:
            self._last = event = Event()
            self._kernels.put((kernel, event))
        return event

    def record_event(self):
        check()
        return self._last

    def wait_event(self, event):
        self.launch(event.ended.wait)

    def query(self):
        return self._last.query()

    def synchronize(self):
        self._last.synchronize()


def current_stream(device=None):
    index = index_of(device)
    if stream := vars(_thread).get(f"stream {index}"):
        return stream
    return _default_streams.get(index) or _default_streams.setdefault(index, Stream(index))


@contextlib.contextmanager
def _on_stream(stream):
    """As in torch, leaving it touches the device that was current before."""
    device, before = index_of(), current_stream(stream.index)
    _set_device(stream.index)
    setattr(_thread, f"stream {stream.index}", stream)
    try:
        yield
    finally:
        setattr(_thread, f"stream {stream.index}", before)
        _set_device(device)


def _set_device(device):
    _thread.device = index_of(device)
    _contexts.add(_thread.device)


def synchronize(device=None):
    for event in [each.record_event() for each in _streams if each.index == index_of(device)]:
        event.synchronize()


def uuid_of(device=None):
    return f"stand-in-{names()[index_of(device)]}"


def install():
    vars(torch.cuda).update(
        is_available=lambda: bool(names()),
        is_initialized=lambda: bool(_contexts),
        device_count=lambda: len(names()),
        current_device=index_of,
        set_device=_set_device,
        get_device_properties=lambda device=None: SimpleNamespace(uuid=uuid_of(device), total_memory=16 << 30),
        Stream=Stream,
        current_stream=current_stream,
        stream=_on_stream,
        synchronize=synchronize,
        _sleep=lambda cycles: current_stream().launch(lambda: time.sleep(cycles / _CYCLES_A_SECOND)),
    )
    torch._C._cuda_hasPrimaryContext = _contexts.__contains__
