"""No tensor that torch can make crashes a process, or arrives with other values."""

import json

import pytest
import torch

from aiodag.client import wire
from aiodag.serialization.values import Packer
from aiodag.worker.engine.snapshots import Recorder
from aiodag_server.http.payloads import formats, schemas, weights

WAYS = {
    "link": lambda tensor: Packer().copy(tensor).tolist(),
    "msgpack": lambda tensor: wire.decode(wire.encode(tensor)).tolist(),
    "json": lambda tensor: json.loads(formats.encode_json(tensor)),
}


class Subclass(torch.Tensor):
    pass


def zero_gradient():
    values = torch.ones(2, 2, requires_grad=True)
    (gradient,) = torch.autograd.grad(torch.sgn(values).sum(), values)
    assert not gradient.data_ptr()
    return gradient


def shrunk(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


@pytest.mark.parametrize("way", WAYS)
def test_a_gradient_that_is_known_to_be_zero_arrives_as_zeros(way):
    assert WAYS[way](zero_gradient()) == [[0, 0], [0, 0]]
    assert WAYS[way](zero_gradient()[1:, 1]) == [0]
    assert WAYS[way](zero_gradient().as_subclass(Subclass)) == [[0, 0], [0, 0]]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "make",
    [
        lambda: shrunk(torch.ones(1 << 20), 4),
        lambda: shrunk(torch.ones(1024, 1024).T, 4096),
        lambda: shrunk(torch.ones(8)[4:], 16),
        lambda: shrunk(torch.ones(1 << 20).as_subclass(Subclass), 0),
        lambda: torch._to_functional_tensor(torch.ones(4)),
    ],
    ids=["shrunk", "transposed", "offset", "subclass", "functional"],
)
def test_a_tensor_that_lacks_its_memory_is_an_error(way, make):
    with pytest.raises(ValueError, match=r"freed or shrunk|has no memory"):
        WAYS[way](make())


@pytest.mark.parametrize("way", ["msgpack", "json"])
def test_a_sparse_tensor_is_sent_dense_unless_it_is_damaged(way):
    assert WAYS[way](torch.eye(2).to_sparse()) == [[1, 0], [0, 1]]
    assert weights.size_of([torch.eye(2).to_sparse()]) < 1000
    with pytest.raises(RuntimeError, match="inconsistent with indices"):
        WAYS[way](torch.sparse_coo_tensor([[10**9]], [1.0], (2,), check_invariants=False))


def test_a_number_too_large_for_a_float32_tensor_is_refused():
    with pytest.raises(ValueError, match="do not all fit float32"):
        schemas.validator(torch.Tensor, lambda _: None)([1e39], False)


def test_a_snapshot_keeps_a_tensors_place_in_autograd():
    weights = torch.ones(2, requires_grad=True)
    snapshot = Recorder().snapshot(doubled := weights * 2)
    assert snapshot.restored(in_place=True) is doubled
    doubled.mul_(100)
    snapshot.restored(in_place=True).sum().backward()
    assert weights.grad.tolist() == [2, 2]
