"""This trains in the style of FSDP, and checks against one process.

Each worker has a shard of the weights and its own data.
"""

import asyncio

import torch

import aiodag
from aiodag import ReduceOp, collective

WORKERS, WIDTH, RATE = 2, 8, 0.1
ON_GPUS = torch.cuda.device_count() >= WORKERS
DEVICE = "cuda" if ON_GPUS else "cpu"


def first_weights() -> torch.Tensor:
    return torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))


def gradient_of(weights: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    weights, inputs = weights.detach().requires_grad_(), inputs.to(weights.device)
    return torch.autograd.grad(torch.nn.functional.mse_loss(torch.tanh(inputs @ weights), inputs), weights)[0]


@aiodag.actor(num_gpus=int(ON_GPUS))
class Worker:
    def __init__(self, rank: int) -> None:
        self.weights = first_weights().chunk(WORKERS)[rank].to(DEVICE)

    def shard(self) -> torch.Tensor:
        return self.weights

    def gradient(self, weights: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        return gradient_of(weights, inputs)

    def update(self, gradient: torch.Tensor) -> torch.Tensor:
        self.weights -= RATE * gradient
        return self.weights


workers = [Worker.bind(rank) for rank in range(WORKERS)]
with aiodag.InputNode() as inp:
    gathered = collective.allgather.bind([each.shard.bind() for each in workers])
    gradients = [each.gradient.bind(gathered[rank], inp.batch[rank]) for rank, each in enumerate(workers)]
    shards = collective.reducescatter.bind(gradients, ReduceOp.AVG)
    step = aiodag.MultiOutputNode([each.update.bind(shards[rank]) for rank, each in enumerate(workers)])


async def main() -> None:
    batches = torch.randn(5, WORKERS, 4, WIDTH)
    # `ordered`, so that each step sees the weights of the one before, although all are sent at once.
    async with aiodag.compile(step, ordered=True) as dag:
        *_, trained = await asyncio.gather(*(dag.execute(batch=batch) for batch in batches))

    weights = first_weights()
    for batch in batches:
        weights -= RATE * gradient_of(weights, batch)
    torch.testing.assert_close(torch.cat(trained), weights)
    print("the weights match")


if __name__ == "__main__":
    asyncio.run(main())
