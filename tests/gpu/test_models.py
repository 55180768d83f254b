"""Models where they will run. `make test` runs the same checks on the CPU, and not on the stand-in."""

import asyncio
import json
import random

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import aiodag
from aiodag_server.models import LanguageModel, embedding_flow, reranking_flow
from aiodag_server.models.language import attention
from benchmarks import gpu
from benchmarks.random_model import save_random_model, text_of, tokens_of
from tests.service.tiny import one_thread, tiny_config, tiny_model, tiny_tokenizer  # noqa: F401

SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.05,
}


pytestmark = pytest.mark.usefixtures("without_the_stand_in")


async def test_bfloat16_picks_the_best_tokens_with_neither_cudnn_nor_the_math_kernel(tmp_path, where):
    """bfloat16 results change with the batch, so each token need only be nearly the best by float32."""
    exact = save_random_model(tmp_path, where, **SIZES).float()
    chance = random.Random(0)
    prompts = [chance.choices(range(512), k=length) for length in (1, 7, 301)]
    torch.backends.cuda.enable_math_sdp(False)
    try:
        async with aiodag.compile(LanguageModel(str(tmp_path), 2, "bfloat16").generate, launcher="inline") as dag:
            texts = await asyncio.gather(*(dag.execute(text_of(each), 16) for each in prompts))
        assert torch.backends.cuda.cudnn_sdp_enabled() == (where == "cpu")
    finally:
        torch.backends.cuda.enable_math_sdp(True)
        torch.backends.cuda.enable_cudnn_sdp(True)
    for prompt, pieces in zip(prompts, texts, strict=True):
        made = tokens_of("".join(pieces))
        with torch.no_grad():
            logits = exact(torch.tensor([prompt + made[:-1]], device=where)).logits[0, len(prompt) - 1 :]
        assert len(made) == 16
        # A token at random falls about 2.5 short.
        assert (logits.amax(1) - logits[range(16), made]).max() < 0.2


async def test_attention_asks_for_nothing_that_only_a_gpus_math_kernel_has(tmp_path, monkeypatch):
    """That is a mask together with fewer heads of keys than of queries."""
    calls, attend = set(), attention.scaled_dot_product_attention

    def note(queries, keys, values, mask, **options):
        calls.add((mask is not None, queries.shape[1] == keys.shape[1]))
        return attend(queries, keys, values, mask, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", note)
    tiny_model(tmp_path)
    async with aiodag.compile(LanguageModel(str(tmp_path)).generate, launcher="inline") as dag:
        await dag.execute("one two", 2)
    assert calls == {(True, True)}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03)])
async def test_an_embedder_and_a_reranker_agree_with_float32_on_the_cpu(tmp_path, where, dtype, tolerance):
    """The texts differ in length, so some are padded in a batch and one has a pass of its own."""
    query, texts = "Paris?", ["Cats purr.", "a", "Paris is in France.", "long " * 40]
    torch.manual_seed(0)
    config = tiny_config("bert", num_hidden_layers=2, num_labels=1, initializer_range=0.15)
    exact, tokenizer = AutoModelForSequenceClassification.from_config(config).eval(), tiny_tokenizer()
    for name, model in {"embedder": exact.bert, "reranker": exact}.items():
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    modules = {"Transformer": "", "Pooling": "pooling"}
    (tmp_path / "embedder/modules.json").write_text(
        json.dumps([{"type": f"sentence_transformers.{kind}", "path": path} for kind, path in modules.items()])
    )
    (tmp_path / "embedder/pooling").mkdir()
    (tmp_path / "embedder/pooling/config.json").write_text(json.dumps({"pooling_mode": "mean"}))
    with torch.no_grad():
        vectors = [exact.bert(**tokenizer(each, return_tensors="pt")).last_hidden_state[0].mean(0) for each in texts]
        scores = [exact(**tokenizer(query, each, return_tensors="pt")).logits.sigmoid().item() for each in texts]

    launcher = "local" if where == "cuda" else "inline"
    async with (
        aiodag.compile(embedding_flow(str(tmp_path / "embedder"), dtype, actors_in_all=2), launcher=launcher) as embed,
        aiodag.compile(reranking_flow(str(tmp_path / "reranker"), dtype, actors_in_all=2), launcher=launcher) as rerank,
    ):
        embeddings = torch.tensor((await embed.execute(texts))["embeddings"])
        torch.testing.assert_close(embeddings, torch.stack(vectors), atol=2 * tolerance, rtol=0)
        assert (await rerank.execute(query, texts))["scores"] == pytest.approx(scores, abs=tolerance / 3)


async def test_the_benchmark_of_generation_counts_whole_answers(monkeypatch, where):
    monkeypatch.setattr(gpu, "CLIENTS", 2)
    compile_graph = aiodag.compile
    monkeypatch.setattr(aiodag, "compile", lambda graph, **_: compile_graph(graph, launcher="inline"))
    try:
        figures = await gpu.generation(where, SIZES, new_tokens=3, turns=1)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)
    assert min(figures.values()) > 0 and len(figures) == 4
