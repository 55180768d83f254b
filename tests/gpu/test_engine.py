"""The language models' engine where it will run. `make test` runs the same checks on the CPU."""

import asyncio
import contextlib
import functools
import os
import random
import signal
import warnings
from collections import Counter

import numpy
import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import aiodag
from aiodag_server.models import LanguageModel
from aiodag_server.models.language.answers import Answer
from aiodag_server.models.language.batches import Batch, Limits
from aiodag_server.models.language.logprobs import Logprobs
from aiodag_server.models.language.packing import pack_chunks, pack_picks
from aiodag_server.models.language.requests import Request, Sampling
from aiodag_server.models.language.sampling import Sampler
from aiodag_server.models.language.scheduler import Chunk, Scheduler
from aiodag_server.models.language.stage import Stage
from tests.service.tiny import WORDS, counts_of, one_thread, reference, texts_of, tiny_model  # noqa: F401
from tests.support import until

pytestmark = pytest.mark.usefixtures("without_the_stand_in")

STEM = "the quick brown fox " * 4
PROMPTS = ["one two three", "a", STEM + "jumps", STEM + "sleeps", STEM * 4]
GREEDY = Sampling(0, 1, len(WORDS), 0, 1)
READS = ("tolist", "item", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__")
"""Each makes the host wait for a GPU."""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    tiny_model(folder := tmp_path_factory.mktemp("llama"))
    return folder


async def test_the_text_is_the_same_alone_in_a_batch_after_a_prefix_hit_and_after_preemption(llama, where):
    expected = reference(llama, PROMPTS, 40, where)
    language = LanguageModel(str(llama), 2, "float32", kv_cache_tokens=384)
    async with aiodag.compile(language.generate, launcher="inline") as dag:
        assert await texts_of(dag, PROMPTS[2:3], 40) == expected[2:3]
        assert (await counts_of(dag, language))["reused_tokens"] == 0
        assert await texts_of(dag, PROMPTS[3:4], 40) == expected[3:4]
        assert (await counts_of(dag, language))["reused_tokens"] == len(STEM)
        assert await texts_of(dag, PROMPTS * 3, 40) == expected * 3
        counts = await counts_of(dag, language)
    assert counts["preemptions"] > 0 == counts["used_blocks"]


async def test_stages_of_ranks_give_the_same_text_and_outlive_a_death(tmp_path, where, preload, monkeypatch):
    """On one GPU the ranks pose as hosts, and the stages' edge is CUDA IPC. On several it is NCCL."""
    if where == "cpu":  # Gloo takes the same way as NCCL does.
        monkeypatch.setattr(aiodag, "TorchTensorType", functools.partial(aiodag.TorchTensorType, transport="gloo"))
    tiny_model(tmp_path, "qwen3", attention_bias=True, intermediate_size=63)
    expected = reference(tmp_path, PROMPTS, 8, where)
    preload("aiodag_server.models.generation", "transformers.models.qwen3.modeling_qwen3")
    language = LanguageModel(str(tmp_path), 2, "float32", ranks=2, device=where, kv_cache_tokens=2000)
    async with aiodag.compile(language.generate, launcher="local") as dag:
        assert await texts_of(dag, PROMPTS, 8) == expected
        (edge,) = [line for line in str(dag.plan).splitlines() if "%1 -> Stage_2" in line]
        assert edge.endswith("auto" if where == "cuda" else "gloo")

        async def kill(name):
            restarts = dag.stats().actors[name].restarts
            os.kill(dag.stats().actors[name].pids[0], signal.SIGKILL)
            await until(lambda: dag.stats().actors[name].restarts > restarts and dag.stats().ready)

        # No request sees this death, so only the stage itself can know that the cached prefixes are gone.
        await kill("Stage")
        assert await texts_of(dag, PROMPTS, 8) == expected
        pid = dag.stats().actors["Stage_2"].pids[0]
        os.kill(pid, signal.SIGSTOP)
        doomed = dag.execute(PROMPTS[2], 8)
        await until(lambda: counts_of(dag, language, "running"))
        await kill("Stage_2")
        with pytest.raises(aiodag.ActorDiedError):
            await doomed
        assert await counts_of(dag, language, "used_blocks") == 0
        assert await texts_of(dag, PROMPTS, 8) == expected


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view:
            self.counts[function.__name__.partition(".")[0]] += 1
        return function(*args, **kwargs or {})


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts[function.__name__] += 1
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def synchronizations(where):
    """Gives the list of those that CUDA itself reports."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = []
        if where == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            if where == "cuda":
                torch.cuda.set_sync_debug_mode("default")
            found += [each for each in caught if "synchronizing CUDA operation" in str(each.message)]


def request_of(prompt, sampling=GREEDY, logprobs=None):
    return Request(prompt, b"", 9, sampling, Answer(None, ()), logprobs, False)


@pytest.mark.parametrize(
    "sampling", [GREEDY, Sampling(0.8, 0.9, 50, 0.01, 1.2, 7, 0.5, 0.5, {3: 1.0})], ids=["greedy", "sampled"]
)
def test_a_step_has_as_many_operations_for_32_sequences_as_for_one(llama, where, sampling):
    spec = LanguageModel(str(llama), 2, "float32").actor._blueprint.args[0]
    first, last = Stage(spec, 0, 1), Stage(spec, 1, 1)

    def counts_of_a_prefill_and_a_decode(size):
        scheduler, found = Scheduler(Limits(4096, 2048, 1 << 20, 1 << 20), 1), []
        logprobs = None if sampling is GREEDY else Logprobs(None, 2, True, 0)
        for index in range(size):
            scheduler.add(request_of([index] * (30 + index % 5), sampling, logprobs))
        for number in range(2):
            scheduler.complete(chunks := scheduler.schedule())
            batch = Batch(number, None, *pack_chunks(chunks), 256, False)
            picks = pack_picks(chunks, [range(0)] * size, len(WORDS), False)
            with synchronizations(where) as waits, Calls() as calls, Operations() as operations:
                hidden = first.forward(batch, None)
                results = last.forward(batch, hidden, picks)
            assert (hidden.tensor.device.type, len(results)) == (where, size)
            assert (calls.counts["scaled_dot_product_attention"], sum(map(calls.counts.__getitem__, READS))) == (4, 1)
            assert len(waits) == (where == "cuda")
            found.append(operations.counts)
            for chunk, pick in zip(chunks, results, strict=True):
                chunk.sequence.tokens.append(pick.token)
        return found

    counts_of_a_prefill_and_a_decode(1)  # The first step allocates the cache.
    one, two, many = map(counts_of_a_prefill_and_a_decode, (1, 2, 32))
    assert two == many
    # A result with several rows may have to be copied into their order, which one row never does.
    assert all((each - alone).keys() <= {"clone", "_unsafe_view"} for each, alone in zip(many, one, strict=True))


def picked(where, logits, requests):
    chunks = [Chunk(each, 0, 1, True) for each in requests]
    picks = pack_picks(chunks, [range(0)] * len(chunks), logits.shape[1], False)
    sampler = Sampler(transformers.GenerationConfig(), logits.shape[1], where)
    return [each.token for each in sampler(logits.to(where).clone(), picks)]


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "min_p", "penalty"),
    [
        (1, 1, 12, 0, 1),
        (0.6, 1, 12, 0, 3),
        (2, 0.7, 12, 0, 1),
        (1, 1, 4, 0, 1),
        (1, 1, 12, 0.3, 1),
        (2, 0.8, 6, 0.1, 1),
    ],
)
def test_tokens_are_drawn_with_the_chances_that_transformers_gives_them(
    where, temperature, top_p, top_k, min_p, penalty
):
    logits, draws = torch.linspace(-1, 2, 12)[torch.randperm(12, generator=torch.manual_seed(0))][None], 4000
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(float(penalty)),
            transformers.TemperatureLogitsWarper(float(temperature)),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    prompt = [int(logits.argmax()), int(logits.argmin())]
    chances = processors(torch.tensor([prompt]), logits.clone()).softmax(1)[0].numpy()
    requests = [request_of(prompt, Sampling(temperature, top_p, top_k, min_p, penalty, seed)) for seed in range(draws)]
    others = [request_of([0], Sampling(0, 1, 12, 0, 1)), request_of([0], Sampling(9, 1, 1, 0, 1))]
    *tokens, greedy, narrowest = picked(where, logits.repeat(draws + 2, 1), requests + others)
    counts = numpy.bincount(tokens, minlength=12)
    assert (abs(counts - draws * chances) <= 4 * numpy.sqrt(draws * chances)).all()
    assert greedy == narrowest == prompt[0]
    assert [picked(where, logits, [each])[0] for each in requests[:10]] == tokens[:10]


@pytest.mark.parametrize(
    ("logits", "temperature"), [([0, torch.nan], 0), ([0, torch.nan], 1), ([0, torch.inf], 1), ([-torch.inf] * 2, 1)]
)
def test_logits_that_overflowed_fail_one_sequence_and_leave_the_device_working(where, logits, temperature):
    requests = [request_of([0], Sampling(temperature, 0.9, 2, 0.1, 1)) for _ in "ab"]
    assert picked(where, torch.tensor([logits, [0, 100.0]]), requests) == [-1, 1]


async def test_a_replica_with_a_stage_that_is_down_gets_no_requests(llama, where, preload):
    preload("aiodag_server.models.generation", "transformers.models.llama.modeling_llama")
    language = LanguageModel(str(llama), 1, "float32", kv_cache_tokens=400).options(replicas=2, max_restarts=0)
    async with aiodag.compile(language.generate, launcher="local") as dag:
        expected = await texts_of(dag, PROMPTS, 4)
        os.kill(dag.stats().actors["Stage"].pid, signal.SIGKILL)
        await until(lambda: dag.stats().actors["Stage"].lost)
        with contextlib.suppress(aiodag.ActorDiedError):  # The engine may hear of it only through this one.
            await dag.execute("a", 1)
        assert await texts_of(dag, PROMPTS, 4) == expected


async def test_random_requests_that_are_cancelled_and_preempted_give_their_own_text(llama, where):
    chance, language = random.Random(0), LanguageModel(str(llama), 3, "float32", replicas=2, kv_cache_tokens=400)
    expected = dict(zip(PROMPTS, reference(llama, PROMPTS, 30, where), strict=True))

    async def client(dag, prompt, reads, priority):
        aiodag.priority.set(priority)
        text = ""
        async with contextlib.aclosing(dag.stream(prompt, 30)) as pieces:
            async for piece in pieces:
                text, reads = text + piece, reads - 1
                if not reads:
                    return expected[prompt].startswith(text)
        return text == expected[prompt]

    async with aiodag.compile(language.generate, launcher="inline") as dag:
        work = [(chance.choice(PROMPTS), chance.choice([1, 9, 99]), chance.choice([-1, 0, 0])) for _ in range(40)]
        assert all(await asyncio.gather(*(client(dag, *each) for each in work)))
        await until(lambda: dag.stats().inflight == 0)
        (replicas,) = await dag.call(language.actor.stats)
    assert [(each["used_blocks"], each["running"], each["waiting"]) for each in replicas] == [(0, 0, 0)] * 2
    assert all(each["reused_tokens"] for each in replicas)
