"""Plain values, tensors and arrays skip pickle's reducers, and arrive just as they would through them."""

import copy
import enum

import msgspec
import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aiodag.serialization import direct
from aiodag.serialization.values import LARGE, Packer, unpack
from tests.fuzzing import damaged, seeded

SHAPES = st.sampled_from([(), (1,), (3, 2), (2, 1, 4), (LARGE - 1,), (LARGE,)])
TORCH_DTYPES = [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.uint8, torch.bool]


def numbers(shape):
    return numpy.arange(1, 1 + numpy.prod(shape, dtype=int)).reshape(shape) % 7


tensors = st.builds(lambda shape, dtype: torch.tensor(numbers(shape)).to(dtype), SHAPES, st.sampled_from(TORCH_DTYPES))
arrays = st.builds(lambda shape, dtype: numpy.array(numbers(shape), dtype), SHAPES, st.sampled_from("?bHqefD"))
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()


def plain(leaves):
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner),
        max_leaves=6,
    )


def describe(value):
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, value.resolve_conj().to(torch.complex128).numpy().tobytes()
    if isinstance(value, numpy.ndarray):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [(key, describe(each)) for key, each in value.items()]
    return type(value), list(map(describe, value)) if isinstance(value, list | tuple) else value


def overwrite(value):
    if isinstance(value, torch.Tensor | numpy.ndarray):
        value[...] = 0
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        overwrite(each)


def is_direct(payload):
    return (payload if type(payload) is bytes else payload[0])[0] != direct.PICKLE_BYTE


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(tensors | arrays, plain(tensors | arrays | scalars))
def test_a_plain_value_takes_the_direct_encoding_and_arrives_equal_writable_and_apart(array, rest):
    for value in ((array,), [rest, array]):
        expected, payload = describe(value), Packer().snapshot(value)
        arrived = unpack(payload)
        assert is_direct(payload) and describe(arrived) == expected
        overwrite(arrived)
        assert describe(value) == expected


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.lists(plain(scalars | st.floats() | st.text(st.characters())), max_size=4).map(tuple))
def test_a_value_without_arrays_arrives_as_it_would_by_pickle(value):
    assert repr(unpack(Packer().snapshot(value))) == repr(value)


class Level(enum.IntEnum):
    HIGH = 1


@pytest.mark.parametrize(
    ("part", "fits"),
    [
        ({"id": 1, 2: [True, None, -0.0, b"\x80", "é"]}, True),
        ([-(2**63), 2**64 - 1, float("nan"), 0.1], True),
        ([2**64], False),
        ({-(2**63) - 1: 0}, False),
        (["\ud800"], False),
        ({"pair": (1, 2)}, False),
        ([()], False),
        ({True: 1}, False),
        ([Level.HIGH, bytearray(1)], False),
    ],
)
def test_messagepack_takes_only_what_it_gives_back_exactly(part, fits):
    payload = Packer().snapshot((part,))
    assert (is_direct(payload), repr(unpack(payload))) == (fits, repr((part,)))


ODD = {
    "transposed": lambda: torch.arange(6.0).view(2, 3).T,
    "expanded": lambda: torch.ones(1).expand(5),
    "offset": lambda: torch.arange(9)[4:],
    "conjugated": lambda: torch.tensor([1 + 2j]).conj(),
    "negated": lambda: torch._neg_view(torch.ones(3)),
    "empty": lambda: torch.empty(0, 3),
    "with a gradient": lambda: torch.ones(2, requires_grad=True) * 2,
    "column order": lambda: numpy.asfortranarray(numbers((3, 4))),
    "strided": lambda: numbers((9,))[::2],
    "big-endian": lambda: numbers((3,)).astype(">i4"),
    "dates": lambda: numbers((3,)).astype("M8[s]"),
    "records": lambda: numpy.ones(2, "i4,f8"),
    "read-only": lambda: numpy.frombuffer(b"\1" * 8, "u1"),
    "large and read-only": lambda: numpy.frombuffer(b"\1" * LARGE, "u1"),
    "no rows": lambda: numpy.empty((0, 3)),
}


@pytest.mark.parametrize("name", ODD)
def test_an_odd_array_arrives_equal_and_writable(name):
    array = ODD[name]()
    arrived = Packer().copy({"array": array})
    assert describe(arrived) == describe({"array": array.detach().resolve_neg() if torch.is_tensor(array) else array})
    overwrite(arrived)


def test_two_references_to_one_object_stay_so():
    array, box, cycle = torch.ones(2), [numpy.ones(2)], [torch.ones(2)]
    cycle.append(cycle)
    for each in (array, box, [], {}):
        one, other = Packer().copy((each, each))
        assert one is other
    assert (arrived := Packer().copy(cycle))[1] is arrived


def test_a_value_that_is_not_plain_is_left_to_the_pickler():
    for other in ({1, 2}, list(range(100)), "long" * 2000, numpy.ma.ones(2), numpy.float32(1), {(1, 2): 3}):
        payload = Packer().snapshot(value := [torch.ones(2), other])
        assert not is_direct(payload) and describe(unpack(payload)) == describe(copy.deepcopy(value))


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_header_raises_or_gives_an_array_of_just_the_bytes_that_came():
    """The skeleton is a pickle, which a link trusts. So only the arrays' headers and bytes are damaged."""
    start = Packer().snapshot((numpy.ones(1),))
    start = start[: start.index(b"\x91\x95")]  # One header, of five fields, follows the skeleton.
    names = st.sampled_from([*vars(torch)][::40]) | st.from_regex(r"[<|][biufcOSUVM]\d{0,2}", fullmatch=True)
    shapes = st.lists(st.sampled_from([0, 1, 2, 4, -1, 2**40, 2**63]), max_size=3)
    sound = st.sampled_from([(0, "float32", [2, 2]), (0, "bfloat16", [8]), (1, "<f8", [2]), (1, "|u1", [4, 4])])
    odd = st.tuples(st.integers(0, 2), names, shapes) | st.tuples(st.just(0), st.just("uint8"), shapes)
    headers = st.builds(
        lambda header, data: [[*header, data, b""]], sound | odd, st.sampled_from([b"a" * 16, b"a", None])
    )
    outcomes = set()

    @seeded
    @given(damaged(headers.map(msgspec.msgpack.encode)))
    def check(encoded):
        try:
            (array,) = unpack([start + encoded, bytearray(b"b" * 16)])
        except Exception:
            outcomes.add("refused")
        else:
            outcomes.add(type(array))
            _, _, shape, data, _ = msgspec.msgpack.decode(encoded)[0]
            raw = array.reshape(-1).view(torch.uint8).numpy() if isinstance(array, torch.Tensor) else array
            assert (raw.tobytes(), array.ndim) == (b"b" * 16 if data is None else data, len(shape))

    check()
    assert outcomes == {"refused", numpy.ndarray, torch.Tensor}
