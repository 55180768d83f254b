"""This runs two pipeline stages, each an MLP that is split over two ranks, and checks them against one process.

Run it, or serve it: aiodag serve examples/tensor_parallel.py:model
"""

import asyncio

import torch
import torch.distributed as dist

import aiodag

WIDTH, HIDDEN = 4, 64
ON_GPUS = torch.cuda.device_count() >= 4
DEVICE = "cuda" if ON_GPUS else "cpu"


def weights(stage: int) -> tuple[torch.Tensor, torch.Tensor]:
    up, down = torch.randn(2, HIDDEN, WIDTH, generator=torch.Generator().manual_seed(stage)) / 4
    return up, down


@aiodag.actor(ranks=2, num_gpus=int(ON_GPUS))
class Block:
    def __init__(self, stage: int) -> None:
        self.up, self.down = (each.chunk(dist.get_world_size())[dist.get_rank()].to(DEVICE) for each in weights(stage))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[-1:] != (WIDTH,):
            raise aiodag.InvalidInputError(f"x: rows must have {WIDTH} numbers, but the shape is {tuple(x.shape)}")
        x = x.to(DEVICE, torch.float32)
        partial = torch.relu(x @ self.up.T) @ self.down
        dist.all_reduce(partial)
        return x + partial


with aiodag.InputNode() as inp:
    hidden = Block.bind(0).forward.bind(inp.x).with_type_hint(aiodag.TorchTensorType())
    model = Block.bind(1).forward.bind(hidden)


def in_one_process(x: torch.Tensor) -> torch.Tensor:
    for up, down in map(weights, range(2)):
        x = x + torch.relu(x @ up.T) @ down
    return x


async def main() -> None:
    x = torch.randn(8, WIDTH)
    async with aiodag.compile(model) as dag:
        torch.testing.assert_close(await dag.execute(x=x), in_one_process(x))
    print("the outputs match")


if __name__ == "__main__":
    asyncio.run(main())
