"""Tiny embedding models and rerankers, against sentence-transformers."""

import asyncio
import json
import shutil

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import Tokenizer, normalizers, processors
from transformers import AutoModel, AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerFast

import aiodag
import aiodag_server
from aiodag_server.models import Embedder, Reranker, embedding_flow, reranking_flow
from aiodag_server.models.padding import by_length
from tests.service.serving import serving
from tests.service.tiny import (
    END,
    WORDS,
    amend,
    one_thread,  # noqa: F401
    tiny_config,
    tiny_tokenizer,
)

TEXTS = ["Cats purr.", "", "Paris is in France. " * 2, "long " * 70, "你好 🎉", f" A dog{WORDS[END]} barks. ", "ΟΔΟΣ"]
QUERY = "Where is Paris?"
OWN, SETTINGS, POOLING = "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"


def save(folder, auto_class, layout="bert", **settings):
    backend = Tokenizer.from_str(tiny_tokenizer().backend_tokenizer.to_str())
    backend.normalizer = normalizers.Strip()
    backend.post_processor = processors.TemplateProcessing("! $A", "! $A ! $B:1", [("!", WORDS.index("!"))])
    PreTrainedTokenizerFast(tokenizer_object=backend, pad_token=WORDS[END], model_max_length=64).save_pretrained(folder)
    torch.manual_seed(0)
    config = tiny_config(layout, **{"num_hidden_layers": 1, "num_labels": 1, "pad_token_id": END} | settings)
    auto_class.from_config(config).save_pretrained(folder)
    return folder


def save_embedder(folder, layout="bert", **settings):
    SentenceTransformer(str(save(folder, AutoModel, layout, **settings)), local_files_only=True).save(
        str(folder), create_model_card=False
    )
    return folder


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    save_embedder(folder / "embedder")
    reranker = str(save(folder / "reranker", AutoModelForSequenceClassification))
    CrossEncoder(reranker, local_files_only=True).save(reranker, create_model_card=False)
    return folder


@pytest.fixture
def embedder(originals, tmp_path):
    return shutil.copytree(originals / "embedder", tmp_path / "embedder")


@pytest.fixture
def reranker(originals, tmp_path):
    return shutil.copytree(originals / "reranker", tmp_path / "reranker")


async def run(flow, *arguments):
    async with aiodag.compile(flow, launcher="inline") as dag:
        return await dag.execute(*arguments)


async def assert_same_vectors(folder, texts=TEXTS):
    expected = SentenceTransformer(str(folder), local_files_only=True).encode(texts, batch_size=1)
    numpy.testing.assert_allclose((await run(embedding_flow(str(folder)), texts))["embeddings"], expected, atol=1e-4)


async def assert_same_scores(folder):
    expected = CrossEncoder(str(folder), local_files_only=True).predict([(QUERY, each) for each in TEXTS], batch_size=1)
    numpy.testing.assert_allclose((await run(reranking_flow(str(folder)), QUERY, TEXTS))["scores"], expected, atol=1e-4)


def setting(file, **settings):
    return lambda folder: amend(folder / file, **settings)


def with_modules(change):
    def alter(folder):
        (folder / "modules.json").write_text(json.dumps(change(json.loads((folder / "modules.json").read_text()))))

    return alter


def module(kind, path):
    return {"idx": 2, "name": "2", "path": path, "type": f"sentence_transformers.models.{kind}"}


def normalized_and_truncated(folder):
    with_modules(lambda modules: [*modules, module("Normalize", "2_Normalize")])(folder)
    amend(folder / SETTINGS, truncate_dim=8)


def with_settings_under_an_old_name(folder):
    (folder / OWN).unlink()
    amend(folder / "sentence_distilbert_config.json", max_seq_length=12)


def without_weights(prefix):
    def alter(folder):
        path = folder / "model.safetensors"
        save_file({name: each.clone() for name, each in load_file(path).items() if not name.startswith(prefix)}, path)

    return alter


@pytest.mark.parametrize(
    "alter",
    [
        *(setting(POOLING, pooling_mode=each) for each in ("mean", "cls", "max", "lasttoken")),
        setting(SETTINGS, prompts={"query": "Find this: "}, default_prompt_name="query"),
        setting(SETTINGS, prompts={"query": None}, default_prompt_name="query"),
        setting(OWN, do_lower_case=True),
        normalized_and_truncated,
        with_settings_under_an_old_name,
        without_weights("pooler."),
    ],
)
async def test_vectors_equal_sentence_transformers(embedder, alter):
    alter(embedder)
    await assert_same_vectors(embedder)


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("convbert", {"embedding_size": 32}),
        (
            "llama",
            {
                "rope_parameters": {
                    "rope_type": "longrope",
                    "original_max_position_embeddings": 16,
                    "short_factor": [1.0] * 4,
                    "long_factor": [4.0] * 4,
                }
            },
        ),
    ],
)
async def test_a_vector_does_not_depend_on_the_others_in_its_batch(tmp_path, layout, settings):
    await assert_same_vectors(save_embedder(tmp_path, layout, **settings), ["shorter", "just a little longer"] * 2)


async def test_a_very_long_text_is_read_from_the_right_end_or_refused(embedder):
    amend(embedder / "tokenizer_config.json", truncation_side="left")
    await assert_same_vectors(embedder, ["a" * 200_000 + " the end"])
    with pytest.raises(aiodag.InvalidInputError, match="texts: one is too long at 200009 characters"):
        await run(embedding_flow(str(embedder)), ["a", "the start" + " " * 200_000])


async def test_a_text_with_no_tokens_is_refused(embedder):
    tiny_tokenizer().save_pretrained(embedder)
    with pytest.raises(aiodag.InvalidInputError, match="texts: one has no tokens"):
        await run(embedding_flow(str(embedder)), ["a", "", ""])


def without_modules(folder):
    (folder / "modules.json").unlink()
    amend(folder / OWN, max_seq_length=12)
    amend(folder / "config.json", sbert_ce_default_activation_function=None)


@pytest.mark.parametrize(
    "alter",
    [
        setting(SETTINGS, activation_fn="torch.nn.modules.linear.Identity"),
        setting(SETTINGS, prompts={"query": "Find this: "}, default_prompt_name="query"),
        setting(OWN, do_lower_case=True, max_seq_length=24),
        without_modules,
    ],
)
async def test_scores_equal_the_cross_encoders(reranker, alter):
    alter(reranker)
    await assert_same_scores(reranker)


async def test_a_decoder_is_padded_with_its_own_token(tmp_path):
    await assert_same_scores(save(tmp_path, AutoModelForSequenceClassification, "qwen3", pad_token_id=300))


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (with_modules(lambda modules: [*modules, module("Dense", "2_Dense")]), "Pooling, Dense"),
        (with_modules(lambda old: [old[0], module("Normalize", "2_Normalize"), old[1]]), "Normalize, Pooling"),
        (with_modules(lambda old: [old[0] | {"type": "custom.Transformer"}, old[1]]), "custom.Transformer"),
        (with_modules(lambda old: [old[0] | {"path": "0_Transformer"}, old[1]]), "in the folder 0_Transformer"),
        (setting(POOLING, pooling_mode=["mean", "max"]), "with pooling"),
        (setting(OWN, tokenizer_args={"model_max_length": 8}), "sets tokenizer_args"),
        (setting(OWN, processing_kwargs={"text": {"max_length": 8}}), "sets processing_kwargs"),
        (setting(OWN, modality_config={"message": {"method": "forward"}}), "sets modality_config"),
        (setting(SETTINGS, model_type="SparseEncoder"), "saved as a SparseEncoder"),
        (setting("config.json", model_type="t5", num_decoder_layers=1), "also has a decoder"),
        (without_weights("encoder.layer.0.output"), "lack encoder.layer.0.output"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_an_embedding_model_that_would_differ_is_refused(embedder, alter, message):
    alter(embedder)
    with pytest.raises(aiodag.GraphError, match=message):
        await run(embedding_flow(str(embedder)), ["a"])


def with_a_chat_template(folder):
    (folder / "modules.json").unlink()
    (folder / "chat_template.jinja").write_text("{{ messages }}")


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (setting(SETTINGS, activation_fn="torch.nn.LogSigmoid"), "go through torch.nn.LogSigmoid"),
        (with_modules(lambda modules: [*modules, module("Dense", "1_Dense")]), "Transformer, Dense"),
        (without_weights("classifier."), "lack classifier"),
        (with_a_chat_template, "chat template"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_reranker_that_would_differ_is_refused(reranker, alter, message):
    alter(reranker)
    with pytest.raises(aiodag.GraphError, match=message):
        await run(reranking_flow(str(reranker)), "a", ["b"])


async def test_they_are_nodes_with_replicas_and_a_wrong_value_fails_only_its_own_request(embedder, reranker):
    many, embedding = TEXTS * 10, Embedder.options(replicas=2).bind(str(embedder))
    with aiodag.InputNode() as inp:
        scores = Reranker.bind(str(reranker)).score.bind(inp.text, inp.documents)
        graph = aiodag.MultiOutputNode([embedding.embed.bind(inp.text), scores])
    async with aiodag.compile(graph, launcher="inline") as dag:
        asked = [(QUERY, many), ("a", "one text"), ("a", []), (["a"], ["b"]), ("b", TEXTS[:2])]
        results = await asyncio.gather(*(dag.execute(text=a, documents=b) for a, b in asked), return_exceptions=True)
        assert dag.stats().actors["Embedder"].ready_replicas == 2
    assert [type(each) for each in results[1::2]] == [aiodag.InvalidInputError] * 2
    vectors, expected = SentenceTransformer(str(embedder), local_files_only=True), CrossEncoder(str(reranker))
    for (text, documents), (vector, scores) in zip(asked[::2], results[::2], strict=True):
        numpy.testing.assert_allclose(vector, vectors.encode(text), atol=1e-4)
        pairs = [(text, each) for each in documents]
        numpy.testing.assert_allclose(scores, expected.predict(pairs) if pairs else [], atol=1e-4)


async def test_a_call_has_only_some_of_its_texts_under_way_at_once(reranker):
    flow, waiting = reranking_flow(str(reranker)), []

    @aiodag.flow(step=flow.graphs["step"])
    async def watched(step, documents):
        class Watch:
            def execute(self, *arguments):
                waiting.append(step.stats().inflight + step.stats().queued)
                return step.execute(*arguments)

        return await flow.function(Watch(), "a", documents)

    scores = (await run(watched, ["b", "c", "d"] * 100))["scores"]
    assert 64 <= max(waiting) <= 128
    numpy.testing.assert_allclose(scores, scores[:3] * 100, atol=1e-4)


async def test_models_that_start_at_once_in_one_process_leave_transformers_as_it_was(embedder):
    before = PreTrainedModel.tie_weights, torch.get_default_dtype()
    await asyncio.gather(*(run(embedding_flow(str(embedder), "bfloat16"), ["a"]) for _ in range(4)))
    assert (PreTrainedModel.tie_weights, torch.get_default_dtype()) == before


async def test_the_examples_are_answered_and_a_tensor_is_an_embedding(embedder, reranker):
    @aiodag.flow
    async def halves(texts):
        return torch.full((len(texts), 2), 0.5, dtype=torch.bfloat16)

    graphs = {"embed": embedding_flow(str(embedder)), "rerank": reranking_flow(str(reranker)), "halves": halves}
    async with serving(aiodag_server.create_app(graphs, launcher="inline")) as (http, _):
        for name in ("embed", "rerank"):
            async with http.get(f"/graphs/{name}") as response:
                inputs = (await response.json())["input_schema"]["properties"]
            async with http.post(
                f"/graphs/{name}", json={key: each["examples"][0] for key, each in inputs.items() if "examples" in each}
            ) as response:
                assert response.status == 200
        async with http.post("/v1/embeddings", json={"model": "halves", "input": "a"}) as response:
            assert (await response.json())["data"][0]["embedding"] == [0.5, 0.5]


def test_a_long_text_gets_a_pass_of_its_own():
    assert list(by_length([5, 250, 7, 6, 240])) == [[1, 4], [2, 3, 0]]
