"""Declares a causal language model: its stages, the engine that drives them, and flows around that engine."""

import contextlib
import functools
import inspect
import math
from collections.abc import AsyncIterator
from typing import Annotated, Any

from pydantic import Field
from transformers import AutoConfig

import aiodag
from aiodag_server.models.checkpoints import fetch
from aiodag_server.models.hardware import Allocation, Device, choose_hardware
from aiodag_server.models.language import inputs
from aiodag_server.models.language.engine import Engine
from aiodag_server.models.language.prompts import Prompts
from aiodag_server.models.language.rules import read_rules
from aiodag_server.models.language.spec import Spec
from aiodag_server.models.language.stage import Stage

_OWN_OPTIONS = ("replicas", "ranks")


class LanguageModel:
    """Declares a causal language model of the type `llama`, `mistral`, `qwen2` or `qwen3`, which runs on aiodag's
    engine.

    Its attribute `actor` is the engine, whose methods bind into graphs. Its attributes `generate` and `chat` are flows
    around that same actor, ready to serve. The flow `chat` has the inputs and the items of the engine's `complete`.

    Args:
        model: This is a name on the Hugging Face Hub, or a folder.
        stages: The layers are divided among this many actors, which run one after another. Each loads only its own
            weights.
        dtype: This is `"float32"`, `"bfloat16"` or `"float16"`. `"auto"` is float32 on a CPU, and the model's own type
            on a GPU.
        ranks: This many processes share each layer of a stage. The count must divide the model's attention heads and
            its key-value heads.
        replicas: There are this many copies of all the stages. `Dag.scale` cannot change the count, but an update can.
        device: This is `"cpu"` or `"cuda"`. `"auto"` takes the GPUs if there are any.
        kv_cache_tokens: Each replica's KV cache holds this many tokens. By default it fills a quarter of the memory, or
            70% of what is free on the GPUs. A cache that needs more than 90% of that memory is made smaller, with a
            warning.
        actors_in_all: This counts the processes of all your models, so that each gets an equal share of the cores or
            the GPUs. A language model counts once for each stage, rank and replica. Its engine does not count.

    Raises:
        GraphError: The model is not found, is not supported, or cannot be split in that way.
    """

    def __init__(
        self,
        model: str,
        stages: int = 1,
        dtype: str | int = "auto",
        *,
        ranks: int = 1,
        replicas: int = 1,
        device: Device = "auto",
        kv_cache_tokens: int | None = None,
        actors_in_all: int | None = None,
        _allocation: Allocation | None = None,
        _options: dict[str, Any] | None = None,
    ) -> None:
        if isinstance(dtype, int):  # `LanguageModel(name, stages, ranks)` is allowed too.
            ranks, dtype = dtype, "auto"
        options, folder = dict(_options or {}), fetch(model, "language")
        self._again = functools.partial(
            LanguageModel,
            *(model, stages, dtype),
            ranks=ranks,
            replicas=replicas,
            device=device,
            kv_cache_tokens=kv_cache_tokens,
            actors_in_all=actors_in_all,
        )
        self._options = dict(options)
        config = AutoConfig.from_pretrained(folder)
        context, cuts = _context(model, config), _cuts(config, stages)
        _check_counts(config, ranks, replicas, kv_cache_tokens)
        read_rules(folder)  # A checkpoint that the actors would refuse is refused before any starts.
        converses = bool(Prompts(folder, context, config.vocab_size).tokenizer.chat_template)
        processes = actors_in_all or stages * ranks * replicas
        hardware = choose_hardware(
            config, dtype, processes, stages, _allocation, device=device, options=options, is_alone=not actors_in_all
        )
        spec = Spec(
            *(folder, context, config.vocab_size, _long_after(config), cuts, tuple(hardware), processes),
            kv_cache_tokens,
            options=repr(sorted((options | {"ranks": ranks, "replicas": replicas}).items())),
        )
        name = options.pop("name", None)
        graphs = [_graphs(spec, config.hidden_size, ranks, options) for _ in range(replicas)]
        self.actor = Engine.options(name=name).bind(spec, *map(list, zip(*graphs, strict=True)))  # type: ignore[attr-defined]
        self.generate = _flow("generate", self.actor.generate, {})
        # It takes one or the other, so only one has an example.
        example = {"messages": inputs.CONVERSATION} if converses else {"prompt": Field(examples=["Once upon a time"])}
        self.chat = _flow("chat", self.actor.complete, example)

    def options(self, **changes: Any) -> "LanguageModel":
        """Declares the model again with other options, as in `LanguageModel(name).options(replicas=2).actor`.

        Args:
            **changes: These are `replicas`, `ranks`, the engine's `name`, or actor options for the stages.
        """
        own = {name: changes.pop(name) for name in _OWN_OPTIONS if name in changes}
        return self._again(**own, _options=self._options | changes)


def _graphs(spec: Spec, width: int, ranks: int, options: dict[str, Any]) -> tuple[Any, Any]:
    """Declare one replica's stages. Return the graph that runs a batch, and the one that gives their limits."""
    stages = [
        Stage.options(**options | each.options, ranks=ranks).bind(spec, index, ranks)  # type: ignore[attr-defined]
        for index, each in enumerate(spec.hardware)
    ]
    with aiodag.InputNode() as inp:
        hidden = None
        for stage, hardware in zip(stages[:-1], spec.hardware, strict=False):
            hint = aiodag.TorchTensorType((None, width), hardware.dtype)
            hidden = stage.forward.bind(inp.batch, hidden).with_type_hint(hint)
        step = stages[-1].forward.bind(inp.batch, hidden, inp.picks)
    with aiodag.InputNode():
        return step, aiodag.MultiOutputNode([stage.limits.bind() for stage in stages])


def _flow(name: str, method: Any, examples: dict[str, Any]) -> Any:
    """Return a flow that has the inputs of the engine's method. Unlike a graph, it also takes them by position."""
    parameters = [
        each.replace(annotation=Annotated[each.annotation, examples[each.name]]) if each.name in examples else each
        for each in method.signature.parameters.values()
    ]
    with aiodag.InputNode() as inp:
        graph = method.bind(*(inp[at] for at in range(len(parameters))))

    async def run(engine: aiodag.Dag, *arguments: Any) -> AsyncIterator[Any]:
        async with contextlib.aclosing(engine.stream(*arguments)) as items:
            async for item in items:
                yield item

    run.__name__ = name
    engine = inspect.Parameter("engine", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    run.__signature__ = method.signature.replace(parameters=[engine, *parameters])  # type: ignore[attr-defined]
    return aiodag.flow(run, engine=graph)


def _context(model: str, config: Any) -> int:
    """Return the longest sequence for which the stages compute what transformers does."""
    if not getattr(config, "is_causal", True):
        raise aiodag.GraphError(f"{model} is not supported: its attention is not causal")
    if config.to_dict().get("per_layer_config"):
        raise aiodag.GraphError(f"{model} is not supported: its layers have configs of their own")
    limits = [config.max_position_embeddings, getattr(config, "attention_chunk_size", None)]
    if config.model_type == "llama":
        # Its attention has no window, but transformers' cache would drop the keys beyond one.
        limits.append(getattr(config, "sliding_window", None))
    return int(min(filter(None, limits)))


def _long_after(config: Any) -> int | None:
    """Within a model's context, only longrope changes its frequencies with the length."""
    rope = config.rope_parameters
    return int(rope["original_max_position_embeddings"]) if rope["rope_type"] == "longrope" else None


def _check_counts(config: Any, ranks: Any, replicas: Any, kv_cache_tokens: Any) -> None:
    heads, key_heads = config.num_attention_heads, config.num_key_value_heads
    divisors = [count for count in range(1, key_heads + 1) if math.gcd(heads, key_heads) % count == 0]
    if type(ranks) is not int or ranks not in divisors:
        raise aiodag.GraphError(
            f"the model has {heads} attention heads and {key_heads} key-value heads, so it cannot be split over "
            f"{ranks!r} ranks. These counts divide its heads: {', '.join(map(str, divisors))}"
        )
    if not (type(replicas) is int and replicas >= 1):
        raise aiodag.GraphError(f"a language model's replicas must be a whole number from 1, not {replicas!r}")
    if not (kv_cache_tokens is None or kv_cache_tokens >= 1):
        raise aiodag.GraphError(f"kv_cache_tokens must be a whole number from 1, not {kv_cache_tokens!r}")


def _cuts(config: Any, stages: int) -> tuple[int, ...]:
    """Return where the layers are cut so that the stages have equal work, counting the last one's head."""
    layers = config.num_hidden_layers
    if not 1 <= stages <= layers:
        raise aiodag.GraphError(f"the model has {layers} layers, so it cannot be split into {stages} stages")
    head = config.vocab_size / (3 * config.intermediate_size + 3 * config.hidden_size)
    even = [round((layers + head) * index / stages) for index in range(stages)]
    return (*(min(cut, layers - stages + index) for index, cut in enumerate(even)), layers)
