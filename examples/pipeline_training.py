"""This runs one training step on a 1F1B schedule over three stages, and checks it against one process.

The schedule is the order in which each stage's calls are bound.
"""

import asyncio

import torch

import aiodag

STAGES, MICROBATCHES, WIDTH = 3, 6, 16
ON_GPUS = torch.cuda.device_count() >= STAGES
DEVICE = "cuda" if ON_GPUS else "cpu"
BETWEEN_STAGES = aiodag.TorchTensorType((None, WIDTH), torch.float32, "nccl" if ON_GPUS else "gloo")


def make_layer(stage: int) -> torch.nn.Module:
    torch.manual_seed(stage)
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())


@aiodag.actor(num_gpus=int(ON_GPUS))
class Stage:
    def __init__(self, stage: int) -> None:
        self.layer = make_layer(stage).to(DEVICE)

    def forward(self, inputs: torch.Tensor, saved: list) -> torch.Tensor:
        inputs = inputs.to(DEVICE).requires_grad_()
        saved.append((inputs, outputs := self.layer(inputs)))
        return outputs

    def loss_gradient(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        loss = torch.nn.functional.mse_loss(outputs, targets.to(DEVICE)) / MICROBATCHES
        return torch.autograd.grad(loss, outputs)[0]

    def backward(self, gradient: torch.Tensor, saved: list) -> torch.Tensor:
        inputs, outputs = saved.pop(0)
        outputs.backward(gradient)
        return inputs.grad

    def take_gradients(self) -> list[torch.Tensor]:
        gradients = [each.grad for each in self.layer.parameters()]
        self.layer.zero_grad()
        return gradients


def schedule(stage: int) -> list[tuple[str, int]]:
    """Gives enough forwards to fill the stages after this one, and then one forward for each backward."""
    steps = [(2 * batch, "forward", batch) for batch in range(MICROBATCHES)]
    steps += [(2 * (batch + STAGES - 1 - stage) + 1, "backward", batch) for batch in range(MICROBATCHES)]
    return [(direction, batch) for _, direction, batch in sorted(steps)]


def training_step():
    stages = [Stage.bind(stage) for stage in range(STAGES)]
    waiting = [schedule(stage) for stage in range(STAGES)]
    saved = aiodag.State(list)
    with aiodag.InputNode() as inp:
        nodes = {("forward", batch, -1): inp.inputs[batch] for batch in range(MICROBATCHES)}
        while any(waiting):
            for index, stage in enumerate(stages):
                if not waiting[index]:
                    continue
                direction, batch = waiting[index][0]
                before = (direction, batch, index - 1 if direction == "forward" else index + 1)
                if before[2] == STAGES:
                    nodes[before] = stage.loss_gradient.bind(nodes["forward", batch, index], inp.targets[batch])
                if before in nodes:
                    node = getattr(stage, direction).bind(nodes[before], saved)
                    nodes[direction, batch, index] = node.with_type_hint(BETWEEN_STAGES)
                    waiting[index].pop(0)
        return aiodag.MultiOutputNode([stage.take_gradients.bind() for stage in stages])


async def main() -> None:
    inputs, targets = torch.randn(2, MICROBATCHES, 4, WIDTH)
    async with aiodag.compile(training_step(), ordered=True) as dag:
        gradients = await dag.execute(inputs=inputs, targets=targets)

    model = torch.nn.Sequential(*map(make_layer, range(STAGES)))
    torch.nn.functional.mse_loss(model(inputs), targets).backward()
    torch.testing.assert_close(gradients, [[each.grad for each in layer.parameters()] for layer in model])
    print("the gradients match")


if __name__ == "__main__":
    asyncio.run(main())
