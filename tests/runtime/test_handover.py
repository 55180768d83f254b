"""A large buffer is handed on as it is only where nobody could tell, and then outlives whoever held it before."""

import asyncio
import ctypes
import os
import signal
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy
import pytest

import aiodag
from tests.runtime.keeping import WAYS, checksum
from tests.runtime.test_memory import shared_bytes
from tests.support import is_running, until

MB = 1 << 20


def place_of(array):
    """Gives the file and the offset of its first byte, as the kernel has them. Equal places are the same memory."""
    address = array.data_ptr() if hasattr(array, "data_ptr") else array.ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, _, inode, *_ = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= address < end:
            assert int(inode), "it is not in shared memory"
            return int(inode), int(offset, 16) + address - start
    raise AssertionError("it is not mapped")


def image(number=1):
    return (numpy.arange(MB) + number).astype("u1")


@dataclass
class Detection:
    image: numpy.ndarray
    boxes: list


class Wiper:
    def __init__(self, array):
        self.array = array

    def __del__(self):
        self.array[:] = 0


class Buffer(bytearray):
    pass


def wiping(array):
    try:
        yield
    finally:
        array[:] = 0


@aiodag.actor
class Stage:
    def __init__(self):
        self.kept = []

    def plain(self, array):
        array += 1
        return array, place_of(array)

    async def coroutine(self, array):
        await asyncio.sleep(0)
        return self.plain(array)

    @aiodag.batch(max_size=4, max_wait=0.01)
    def batched(self, arrays):
        return list(map(self.plain, arrays))

    @aiodag.batch(max_size=4, max_wait=0.01)
    async def batched_coroutine(self, arrays):
        return list(map(self.plain, arrays))

    @aiodag.batch(max_size=2, max_wait=60)
    def batched_with_a_wiper(self, arrays):
        return [(arrays[0], Wiper(arrays[1])), (arrays[1], None)]

    def images(self, count):
        yield from map(image, range(count))

    def apply(self, function, *arguments):
        return function(*arguments)

    def detect(self, array):
        return Detection(array.reshape(1024, -1), [[0, 1, 2, 3]] * 20), place_of(array)

    def double(self, tensor, keeps_storage):
        self.storage = tensor.untyped_storage() if keeps_storage else None
        return tensor.mul_(2), place_of(tensor)

    def negate(self, tensor):
        return -tensor, place_of(tensor)

    def cut(self, array, bounds):
        return [array[start:end] for start, end in bounds], place_of(array)

    def wipe_when_dropped(self, array, how, is_new):
        array = array.copy() if is_new else array
        if how == "finalize":
            weakref.finalize(unread := Detection(array, []), array.fill, 0)
        elif how == "generator":
            next(unread := wiping(array))
        elif how == "object array":
            unread = numpy.array([Wiper(array)])
        elif how == "buffer":
            buffer = Buffer(8)
            buffer.wiper = Wiper(array)
            unread = numpy.frombuffer(buffer)
        return array, Wiper(array) if how == "__del__" else unread

    def keep(self, way, array, is_new):
        self.kept.append(WAYS[way](array))
        return array + 1 if is_new else array, place_of(array)

    def swap_by_pointers(self, one, other, with_torch):
        at_address = (ctypes.c_ubyte * (MB - 8)).from_address
        views = [numpy.frombuffer(at_address(each.ctypes.data), "u1") for each in (other, one)]
        return list(map(pytest.importorskip("torch").from_numpy, views)) if with_torch else views

    def new(self, array, size):
        return numpy.resize(array[::-1], size), place_of(array)

    def keep_on_self(self, array):
        self.array = array
        return array, place_of(array)

    def overwrite(self):
        self.array[:] = 0

    def checksums(self):
        return [self.kept.pop()() for _ in range(len(self.kept))]

    def segments(self):
        mapped = {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "aiodag (" in line}
        return len(mapped), sum("aiodag (" in os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())


@pytest.fixture(scope="module")
async def stages(launcher):
    actors = [Stage.bind() for _ in range(3)]
    with aiodag.InputNode() as inp:
        keeper = inp
        for actor in [*actors, actors[0]]:  # It links each to each.
            keeper = actor.plain.bind(keeper)
    async with aiodag.compile(keeper, launcher=launcher):
        yield actors


@pytest.mark.every_launcher
@pytest.mark.parametrize("method", ["plain", "coroutine", "batched", "batched_coroutine"])
async def test_an_array_that_is_changed_in_place_passes_every_stage_without_a_copy(stages, compiled, method):
    with aiodag.InputNode() as inp:
        nodes = [getattr(stages[0], method).bind(inp)]
        for stage in stages[1:]:
            nodes.append(getattr(stage, method).bind(nodes[-1][0]))
        graph = aiodag.MultiOutputNode([nodes[-1][0], *(each[1] for each in nodes)])
    inputs = list(map(image, range(8)))
    async with compiled(graph) as dag:
        for number, (array, *places) in enumerate(await asyncio.gather(*map(dag.execute, inputs))):
            assert places == [place_of(array)] * 3
            assert (array == image(number + 3)).all() and (inputs[number] == image(number)).all()


@pytest.mark.parametrize("method", ["plain", "coroutine"])
async def test_the_items_of_a_stream_are_handed_on(stages, compiled, method):
    with aiodag.InputNode():
        graph = getattr(stages[1], method).bind(stages[0].images.bind(30))
    async with compiled(graph) as dag:
        items = [item async for item in dag.stream()]
    assert [checksum(array) for array, _ in items] == [checksum(image(number + 1)) for number in range(30)]
    assert all(place == place_of(array) for array, place in items)


async def through(method, compiled, value, *constants):
    with aiodag.InputNode() as inp:
        graph = method.bind(inp, *constants)
    async with compiled(graph) as dag:
        return await dag.execute(value)


@pytest.mark.parametrize(("size", "fits"), [(MB, True), (MB - 999, True), (MB // 2, False), (MB + 1, False)])
async def test_a_new_array_takes_the_slab_that_its_argument_has_left_if_it_needs_that_size(
    stages, compiled, size, fits
):
    array, place = await through(stages[0].new, compiled, image(), size)
    assert (array == numpy.resize(image()[::-1], size)).all() and (place_of(array) == place) == fits


@pytest.mark.parametrize("size", [MB, 2 * MB])
async def test_a_slab_that_an_argument_has_left_returns_to_its_maker(stages, compiled, size):
    with aiodag.InputNode() as inp:
        graph = stages[1].new.bind((first := stages[0].new.bind(inp, size))[0], size)
        graph = aiodag.MultiOutputNode([graph[0], first[1]])
    async with compiled(graph) as dag:
        assert len({(await dag.execute(image()))[1] for _ in range(100)}) < 20


@pytest.mark.parametrize("with_torch", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_a_result_that_points_into_its_arguments_is_not_overwritten(stages, compiled, with_torch):
    with aiodag.InputNode() as inp:
        graph = stages[0].swap_by_pointers.bind(inp[0], inp[1], with_torch)
    async with compiled(graph) as dag:
        # They are larger than the views, which therefore cannot be handed on.
        results = await dag.execute(*(image(number) for number in (1, 2)))
    assert [checksum(numpy.asarray(each)) for each in results] == [checksum(image(2)[:-8]), checksum(image(1)[:-8])]


async def test_an_image_is_handed_on_beside_its_boxes_and_in_another_shape(stages, compiled):
    detection, place = await through(stages[0].detect, compiled, image())
    assert place_of(detection.image) == place and (detection.image == image().reshape(1024, -1)).all()


@pytest.mark.slow
@pytest.mark.parametrize("keeps_storage", [False, True])
async def test_a_tensor_is_handed_on_unless_its_storage_is_kept(stages, compiled, keeps_storage):
    import torch

    tensor, place = await through(stages[0].double, compiled, torch.ones(MB), keeps_storage)
    assert tensor.equal(torch.full([MB], 2.0)) and (place_of(tensor) != place) == keeps_storage


@pytest.mark.slow
async def test_a_new_tensor_takes_its_arguments_slab(stages, compiled):
    import torch

    tensor, place = await through(stages[0].negate, compiled, torch.ones(MB))
    assert tensor.equal(-torch.ones(MB)) and place_of(tensor) == place


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_new", [False, True])
async def test_what_a_method_keeps_is_changed_by_nobody_else(stages, compiled, way, is_new):
    with aiodag.InputNode() as inp:
        graph = stages[0].keep.bind(way, inp, is_new)
    async with compiled(graph) as dag:
        for number in range(3):
            array, place = await dag.execute(image(number))
            assert (array == image(number + is_new)).all()
            assert place != place_of(array) or way == "in_a_forked_child"  # The child has the copy.
            array[:] = 0
        assert await dag.call(stages[0].checksums) == [[checksum(image(number)) for number in (2, 1, 0)]]


async def test_a_method_that_writes_to_what_it_has_kept_changes_no_result(stages, compiled):
    with aiodag.InputNode() as inp:
        graph = stages[0].keep_on_self.bind(inp)
    async with compiled(graph) as dag:
        array, place = await dag.execute(image())
        await dag.call(stages[0].overwrite)
    assert place != place_of(array) and (array == image()).all()


async def test_two_readers_each_get_a_copy(stages, compiled):
    with aiodag.InputNode() as inp:
        first = stages[0].plain.bind(inp)
        graph = aiodag.MultiOutputNode([first[1], *(each.plain.bind(first[0]) for each in stages[1:])])
    async with compiled(graph) as dag:
        place, (one, its_place), (other, the_others_place) = await dag.execute(image(0))
    assert len({place, its_place, the_others_place}) == 3
    assert (one == image(2)).all() and (other == image(2)).all()


async def test_a_later_call_on_the_same_actor_is_a_reader_too(stages, compiled):
    with aiodag.InputNode() as inp:
        graph = aiodag.MultiOutputNode([stages[0].plain.bind(inp), stages[0].plain.bind(inp)])
    async with compiled(graph) as dag:
        (first, place), (second, _) = await dag.execute(image(0))
    assert (first == image(1)).all() and (second == image(2)).all()
    assert place_of(first) != place == place_of(second)


@pytest.mark.parametrize("bounds", [[(0, MB)] * 2, [(0, MB // 2), (MB // 2, MB)], [(0, MB // 2)]], ids=str)
async def test_views_of_one_buffer_arrive_apart_and_hold_no_more_than_their_own_bytes(stages, compiled, bounds):
    views, place = await through(stages[0].cut, compiled, image(), bounds)
    assert len({place, *map(place_of, views)}) == 1 + len(views)
    assert list(map(checksum, views)) == [checksum(image()[start:end]) for start, end in bounds]


@pytest.mark.parametrize("how", ["__del__", "finalize", "generator", "object array", "buffer"])
@pytest.mark.parametrize("is_new", [False, True])
async def test_a_value_is_captured_before_code_that_runs_when_its_result_is_dropped(stages, compiled, how, is_new):
    with aiodag.InputNode() as inp:
        graph = stages[0].wipe_when_dropped.bind(inp, how, is_new)[0]
    async with compiled(graph) as dag:
        assert (await dag.execute(image()) == image()).all()


async def test_all_results_of_a_batch_are_captured_before_any_is_dropped(stages, compiled):
    with aiodag.InputNode() as inp:
        graph = stages[0].batched_with_a_wiper.bind(inp)[0]
    async with compiled(graph) as dag:
        results = await asyncio.gather(dag.execute(image(1)), dag.execute(image(2)))
    assert list(map(checksum, results)) == [checksum(image(1)), checksum(image(2))]


async def test_handed_on_memory_is_used_again_and_then_returns(compiled):
    stages = [Stage.bind() for _ in range(3)]
    with aiodag.InputNode() as inp:
        made = stages[0].apply.bind(image, inp)
        graph = stages[2].plain.bind(stages[1].plain.bind(made)[0])[1]
    async with compiled(graph) as dag:
        places = [await dag.execute(number) for number in range(100)]
        assert len(set(places)) < 20
        await asyncio.gather(*map(dag.execute, range(40)))
        await until(lambda: shared_bytes(dag, with_driver=False) < MB)


@pytest.mark.parametrize("victim", [0, 1, 2], ids=["its maker", "a holder on its way", "its last sender"])
async def test_a_buffer_that_was_handed_on_survives_the_death_of(victim):
    actors = [Stage.options(name=f"stage {number}").bind() for number in range(3)]
    with aiodag.InputNode() as inp:
        first = actors[1].plain.bind(actors[0].apply.bind(image, inp))
        graph = aiodag.MultiOutputNode([actors[2].plain.bind(first[0])[0], first[1]])
    async with aiodag.compile(graph, launcher="local", retries=1) as dag:
        kept = []
        for round in range(3):
            kept += [await dag.execute(number) for number in range(5 * round, 5 * round + 5)]
            os.kill(pid := (await dag.call(actors[victim].apply, os.getpid))[0], signal.SIGKILL)
            await until(lambda: not is_running(pid))
            await asyncio.gather(*map(dag.execute, range(100, 120)))

        async def hold_one_segment_each():
            return [(await dag.call(each.segments))[0] for each in actors] == [(1, 0), (1, 1), (1, 1)]

        await until(hold_one_segment_each)
    assert all(place == place_of(array) for array, place in kept)
    assert [checksum(array) for array, _ in kept] == [checksum(image(number + 2)) for number in range(15)]


async def test_a_retry_starts_from_the_input_as_it_was(tmp_path):
    def die_once(array):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return array

    with aiodag.InputNode() as inp:
        graph = Stage.bind().apply.bind(die_once, Stage.bind().plain.bind(inp)[0])
    async with aiodag.compile(graph, launcher="local", retries=1) as dag:
        assert (await dag.execute(image(0)) == image(1)).all()
