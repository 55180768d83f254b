"""A language model's engine as an actor among others, and what requests may ask of it. The models are tiny."""

import asyncio
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import aiodag
from aiodag_server.models import LanguageModel
from aiodag_server.models.catalog import load_models
from aiodag_server.models.language.stage import Stage
from aiodag_server.running.targets import Target
from tests.kit import Kit
from tests.service.tiny import (
    WORDS,
    amend,
    counts_of,
    one_thread,  # noqa: F401
    reference,
    texts_of,
    tiny_model,
    tiny_tokenizer,
)
from tests.support import PATIENCE, idle, until

STEM = "the quick brown fox " * 4


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    tiny_model(folder := tmp_path_factory.mktemp("llama"))
    amend(folder / "tokenizer_config.json", chat_template="{{ greeting }}{{ messages[-1].content }}")
    return folder


@pytest.fixture
def copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


def inline(graph, **options):
    return aiodag.compile(graph, launcher="inline", **options)


def text_of(items):
    return "".join(each if isinstance(each, str) else each.get("text", "") for each in items)


async def test_its_methods_bind_into_a_graph_and_stream_only_text(llama):
    language, kit = LanguageModel(str(llama), 2, 1).actor, Kit.bind()
    with aiodag.InputNode() as inp:
        generated = language.generate.bind(kit.echo.bind(inp.text), 6)
        answered = language.chat.bind(
            [{"role": "user", "content": inp.text}], 6, temperature=0, chat_template_kwargs={"greeting": inp.greeting}
        )
        graph = aiodag.MultiOutputNode([aiodag.whole(kit.echo.bind(generated)), aiodag.whole(answered)])
    async with inline(graph) as dag:
        assert list(map("".join, await dag.execute(text="two", greeting="one "))) == reference(
            llama, ["two", "one two"], 6
        )
        with pytest.raises(aiodag.InvalidInputError, match=r"prompt: |messages: "):
            await dag.execute(text=7, greeting="")


async def test_an_unread_stream_gives_up_its_blocks_and_later_goes_on(copy):
    amend(copy / "generation_config.json", eos_token_id=None)
    language = LanguageModel(str(copy), kv_cache_tokens=330)
    async with inline(language.generate) as dag:
        with pytest.raises(aiodag.InvalidInputError, match="the KV cache holds 330 tokens"):
            await dag.execute("a", 330)
        first = await anext(unread := dag.stream("a", 320))

        async def is_paused():
            return await counts_of(dag, language, "used_blocks") == 0

        await until(is_paused)
        assert await texts_of(dag, [STEM * 4], 9) == reference(copy, [STEM * 4], 9)
        await until(lambda: dag.stats().inflight == 1)
        assert [first + "".join([each async for each in unread])] == reference(copy, ["a"], 320)


async def test_a_request_with_nan_spoils_neither_its_neighbours_nor_the_cache(copy):
    expected = reference(copy, [STEM, "a"], 6)
    for path in copy.glob("*.safetensors"):
        if "model.embed_tokens.weight" in (tensors := {name: each.clone() for name, each in load_file(path).items()}):
            tensors["model.embed_tokens.weight"][WORDS.index("#")] = torch.nan
            save_file(tensors, path)
    language = LanguageModel(str(copy), 2, kv_cache_tokens=128)
    async with inline(language.generate) as dag:
        spoiled, other = dag.execute(STEM + "#", 6), dag.execute("a", 6)
        with pytest.raises(RuntimeError, match="logits are NaN"):
            await spoiled
        assert ["".join(await other), *await texts_of(dag, [STEM], 6)] == expected[::-1]
        assert await counts_of(dag, language, "used_blocks") == 0


async def test_a_stage_that_raises_fails_only_its_batch(llama, monkeypatch):
    """The long prompt is too unlike the short one to share its batches, and fails in its second chunk."""
    language, compute = LanguageModel(str(llama), 2), Stage._input

    def failing(self, batch, before):
        if self._is_last and (batch.chunks[:, 0] > 200).any():
            raise MemoryError("no room")
        return compute(self, batch, before)

    monkeypatch.setattr(Stage, "_input", failing)
    async with inline(language.generate) as dag:
        first = await anext(stream := dag.stream("a", 150))
        with pytest.raises(MemoryError, match="no room"):
            await dag.execute(STEM * 12, 4)
        assert [first + "".join([each async for each in stream])] == reference(llama, ["a"], 150)
        assert await counts_of(dag, language, "used_blocks") == 0


async def test_a_cache_that_cannot_fit_is_made_smaller(llama, caplog):
    async with inline(LanguageModel(str(llama), kv_cache_tokens=10**12).generate) as dag:
        assert await texts_of(dag, ["a"], 4) == reference(llama, ["a"], 4)
    assert "tokens that fit the memory" in caplog.text


async def test_waiting_for_a_turn_does_not_count_towards_call_timeout(llama):
    """The limit is raised for the stage alone, so that a slow machine cannot reach it there."""
    language = LanguageModel(str(llama), kv_cache_tokens=128).options(call_timeout=PATIENCE)
    async with inline(language.generate, call_timeout=0.02) as dag:
        assert await texts_of(dag, [STEM] * 8, 40) == reference(llama, [STEM], 40) * 8


async def test_its_actors_cannot_be_scaled_apart_and_an_update_replaces_them_all(llama):
    expected = reference(llama, [STEM], 20)
    async with inline(LanguageModel(str(llama), 2).generate) as dag:
        for name in ("Engine", "Stage_2"):
            with pytest.raises(aiodag.GraphError, match="give the model its replicas when you declare it"):
                await dag.scale(name, 2)
        assert await texts_of(dag, [STEM], 20) == expected
        await dag.scale("Stage", 0)
        assert await texts_of(dag, [STEM], 20) == expected
        updating = asyncio.create_task(dag.update(LanguageModel(str(llama), 2).options(replicas=2).generate))
        while not updating.done():
            assert await texts_of(dag, [STEM] * 2, 20) == expected * 2
        await updating
        assert await texts_of(dag, [STEM] * 2, 20) == expected * 2
        await idle(dag)
        assert sorted(dag.stats().actors) == ["Engine", "Stage", "Stage_2", "Stage_3", "Stage_4"]


@pytest.mark.parametrize("ranks", [3, 4, 0])
def test_ranks_that_do_not_divide_the_heads_are_refused_with_those_that_do(llama, ranks):
    with pytest.raises(aiodag.GraphError, match=r"4 attention heads and 2 key-value heads.*divide its heads: 1, 2$"):
        LanguageModel(str(llama), ranks=ranks)


def test_the_flags_reach_every_stage(llama, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)

    def options(**flags):
        flow = load_models([str(llama)], 2, "auto", None, "local", ranks=2, replicas=2, **flags)[0]["chat"]
        stages = [each._options for each in aiodag.plan(flow).all_actors if str(each) == "Stage"]
        return [(each.ranks, each.num_gpus, each.threads) for each in stages]

    assert (options(), options(device="cpu", threads=3)) == ([(2, 1, 1)] * 4, [(2, 0, 3)] * 4)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(aiodag.GraphError, match="the device is cuda, but this machine has no GPU"):
        options(device="cuda")


def test_the_flags_of_a_language_model_get_no_warning(llama, capsys):
    target = Target(None, models=[str(llama)], stages=2, kv_cache_tokens=64)
    target.load()
    target.warn_of_unused_flags()
    assert "ignored" not in capsys.readouterr().err


async def test_the_models_sampling_defaults_hold_until_a_request_overrides_them(copy):
    (penalized,) = reference(copy, [STEM], 30)
    amend(copy / "generation_config.json", repetition_penalty=1.0)
    (plain,) = reference(copy, [STEM], 30)
    amend(copy / "generation_config.json", repetition_penalty=1.3, do_sample=True, temperature=50.0, top_k=1)
    settings = [{}, {"repetition_penalty": 1}, {"top_k": 0}, {"top_k": -1, "min_p": 1}, {"top_k": 0, "temperature": 0}]
    async with inline(LanguageModel(str(copy)).chat) as dag:
        texts = [text_of(await dag.execute(prompt=STEM, max_tokens=30, seed=0, **each)) for each in settings]
        biased = text_of(await dag.execute(prompt=STEM, max_tokens=3, logit_bias={WORDS.index("z"): 100}))
    assert (texts[:2], texts[3:], biased) == ([penalized, plain], [penalized] * 2, "zzz")
    assert len({plain, penalized, texts[2]}) == 3


async def test_a_prompts_logprobs_are_transformers_even_if_it_is_cached_chunked_or_not_continued(llama):
    prompt = STEM * 4 + "é"
    tokens = torch.tensor([tiny_tokenizer().encode(prompt)])
    with torch.no_grad():
        exact = AutoModelForCausalLM.from_pretrained(llama)(tokens).logits[0].log_softmax(1)
    async with inline(LanguageModel(str(llama), 2).chat) as dag:
        await dag.execute(prompt=prompt, max_tokens=1)
        asked = [dag.execute(prompt=prompt, max_tokens=count, echo=True, logprobs=2, temperature=0) for count in (0, 2)]
        scored, continued = await asyncio.gather(*asked)
        assert text_of(await dag.execute(prompt="a", max_tokens=0, echo=True, logprobs=0)) == "a"

    def column(items, name):
        return [value for each in items for value in each.get("logprobs", {}).get(name, ())]

    length = tokens.shape[1]
    assert (text_of(scored), [text_of(continued)]) == (prompt, [prompt + reference(llama, [prompt], 2)[0]])
    for items, count in ((scored, length), (continued, length + 2)):
        first, *logprobs = column(items, "token_logprobs")
        assert (first, len(logprobs) + 1) == (None, count)
        assert logprobs[: length - 1] == pytest.approx(exact[range(length - 1), tokens[0, 1:]].tolist(), abs=2e-3)
    best = [max(each.values()) for each in column(continued, "top_logprobs")[1:-1]]
    assert best == pytest.approx(exact.amax(1).tolist(), abs=2e-3)
    assert column(scored, "tokens")[-3:] == [" ", "\\xc3", "\\xa9"]
    assert column(continued, "text_offset")[: length + 1] == [*range(len(prompt)), len(prompt), len(prompt)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template is not a variable"),
        ({"chat_template_kwargs": {"tokenize": True}}, "tokenize is not a variable"),
        ({"echo": True}, "echo: it needs a prompt"),
        ({"logit_bias": {10**6: 1}}, "logit_bias: the model's tokens are"),
        ({"min_p": 2}, "min_p: "),
        ({"repetition_penalty": 0}, "repetition_penalty: "),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "takes only text"),
    ],
    ids=lambda value: json.dumps(value)[:30],
)
async def test_a_field_that_cannot_be_followed_is_refused_by_name(chat, fields, message):
    with pytest.raises(aiodag.InvalidInputError, match=message):
        await chat.execute(**{"messages": [{"role": "user", "content": "a"}]} | fields)


@pytest.fixture(scope="module")
async def chat(llama):
    async with inline(LanguageModel(str(llama)).chat) as dag:
        yield dag
