"""These are the ways in which a method can keep an array. Each gives a function that later tells what it holds."""

import os
import threading
import types
import weakref
import zlib
from concurrent.futures import Future


def checksum(array):
    return zlib.crc32(array.tobytes())


def on_an_object(array):
    holder = types.SimpleNamespace(array=array)
    return lambda: checksum(holder.array)


def in_a_closure(array):
    return lambda: checksum(array)


def as_a_view(array):
    view = memoryview(array[::-1])
    return lambda: zlib.crc32(view.tobytes()[::-1])


def in_a_thread(array):
    asked, answer = threading.Event(), Future()

    def hold(array):
        asked.wait()
        answer.set_result(checksum(array))

    def tell():
        asked.set()
        return answer.result()

    threading.Thread(target=hold, args=(array,), daemon=True).start()
    weakref.finalize(tell, asked.set)  # An inline replica may be stopped unasked, and its thread would keep the array.
    return tell


def in_a_forked_child(array):
    (questions, ask), (answers, answer) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        try:
            os.read(questions, 1)
            os.write(answer, b"%d" % checksum(array))
        finally:
            os._exit(0)

    def tell():
        os.write(ask, b"?")
        found = int(os.read(answers, 20))
        os.waitpid(child, 0)
        for descriptor in (questions, ask, answers, answer):
            os.close(descriptor)
        return found

    return tell


WAYS = {each.__name__: each for each in (on_an_object, in_a_closure, as_a_view, in_a_thread, in_a_forked_child)}
