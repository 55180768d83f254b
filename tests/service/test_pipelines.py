"""Six ordinary models through `--model`, against transformers' own results."""

import asyncio
import contextlib
import io
import itertools
import json
import re
import shutil
import subprocess
import wave
from types import SimpleNamespace

import aiohttp
import av
import numpy
import openai
import pytest
import torch
import transformers
from PIL import Image
from typer.testing import CliRunner

import aiodag
from aiodag.client import Client
from aiodag_server import cli
from aiodag_server.app import App
from aiodag_server.http.service import Service
from aiodag_server.models import Embedder, LanguageModel, Pipeline
from aiodag_server.models.catalog import load_models
from aiodag_server.models.pipelines.audio import decode_audio
from aiodag_server.models.pipelines.base import BasePipeline, Call
from aiodag_server.models.pipelines.speech import AudioPipeline
from aiodag_server.models.pipelines.tasks import find_task
from aiodag_server.settings import Settings
from tests.service.serving import serving
from tests.service.tiny import amend, one_thread, tiny_config, tiny_tokenizer  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of /v1/completions.

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WHISPER = "openai/whisper-tiny"
TEXTS = ["Maria lives in Paris.", "What a dull and needlessly long film that was, said Wolfgang.", "Good"]


@contextlib.asynccontextmanager
async def served(model):
    """Inline, because each process that imports transformers takes seconds."""
    graphs, aliases = load_models([model], 1, "auto", None, "inline")
    async with (
        serving(App(Service(graphs, Settings(launcher="inline"), aliases))) as (http, url),
        Client(url) as client,
    ):
        yield http, url, client


@pytest.fixture
def passes(monkeypatch):
    """The sizes of the batches that went through a pipeline whole."""
    sizes, call = [], BasePipeline._call_with_list
    monkeypatch.setattr(
        BasePipeline, "_call_with_list", lambda self, calls: (call(self, calls), sizes.append(len(calls)))[0]
    )
    return sizes


def assert_close(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        assert isinstance(actual, list)
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
    else:
        assert actual == (expected if isinstance(expected, str) else pytest.approx(float(expected), abs=1e-4))


@pytest.mark.parametrize(
    ("model", "task", "settings"),
    [
        (SENTIMENT, "text-classification", [{}, {"top_k": None}]),
        ("dslim/bert-base-NER", "ner", [{}, {"aggregation_strategy": "simple"}]),
        ("distilbert/distilgpt2", "text-generation", [{"do_sample": False, "max_new_tokens": 5}]),
    ],
    ids=["sentiment", "NER", "GPT-2"],
)
async def test_a_text_gets_its_own_result_alone_and_in_a_batch(model, task, settings, passes):
    pipeline = transformers.pipeline(task, model)
    async with served(model) as (http, _, client):
        for parameters in settings:
            expected = [pipeline(each, **parameters) for each in TEXTS]
            async with http.post("/graphs/predict", json={"inputs": TEXTS[0], "parameters": parameters}) as response:
                assert_close(await response.json(), expected[0])
            assert_close(await client.execute("predict", TEXTS, parameters), expected)
        if task != "ner":  # That pipeline cuts a text short by itself.
            with pytest.raises(aiodag.InvalidInputError, match=r"inputs: too long at \d+ tokens"):
                await client.execute("predict", ["a", "word " * 1100], settings[0])
        assert type(await client.execute("predict", "word " * 1100, settings[0] | {"truncation": True})) is list
        with pytest.raises(aiodag.InvalidInputError, match="inputs"):
            await client.execute("predict", {"text": "The film", "textpair": "was dull"})
        for name in ("custom_generate", "num_workers"):
            with pytest.raises(aiodag.InvalidInputError, match=name):
                await client.execute("predict", "a", {name: 1})
    assert max(passes) > 1


async def test_a_text_becomes_another_as_in_generate(passes):
    name, texts = "google/flan-t5-small", ["Translate to German: The house is old.", "Is water wet?", "Name a colour."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    made = [model.generate(**tokenizer(each, return_tensors="pt"), max_new_tokens=30)[0] for each in texts]
    expected = [[{"generated_text": tokenizer.decode(each, skip_special_tokens=True)}] for each in made]
    async with served(name) as (_, _, client):
        assert await client.execute("predict", texts) == expected
    assert "Haus" in expected[0][0]["generated_text"] and max(passes) > 1


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


async def test_uploaded_images_are_classified_and_a_path_is_not_read(tmp_path, passes):
    images = [Image.effect_mandelbrot((60, 40), (-2, -1, 1, 1), 50), Image.new("RGBA", (30, 90), "red")] * 2
    expected = list(map(transformers.pipeline("image-classification", "microsoft/resnet-50"), images[:2]))
    images[0].save(path := tmp_path / "image.png")
    async with served("microsoft/resnet-50") as (http, _, client):
        form = aiohttp.FormData({"inputs": io.BytesIO(png(images[0])), "parameters": '{"top_k": 2}'})
        async with http.post("/graphs/predict", data=form) as response:
            assert_close(await response.json(), expected[0][:2])
        async with http.post("/graphs/predict", data=png(images[1]), headers={"content-type": "image/png"}) as response:
            assert_close(await response.json(), expected[1])
        for _ in itertools.takewhile(
            lambda _: not passes, range(50)
        ):  # Whether requests meet in a batch depends on when they arrive.
            assert_close(await asyncio.gather(*(client.execute("predict", each) for each in images)), expected * 2)
        with pytest.raises(aiodag.InvalidInputError, match="inputs"):
            await client.execute("predict", str(path))
    assert passes


def encoded(samples, container, codec, rate=16_000):
    """In stereo, at 48 kHz."""
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, 48_000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(numpy.stack([samples, samples]), "fltp", "stereo")
        frame.sample_rate = rate
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


@pytest.mark.skipif(not shutil.which("flite"), reason="no flite, which speaks the sentence")
async def test_whisper_answers_the_sdk(tmp_path):
    subprocess.run(["flite", "-voice", "slt", "-t", "Please open the window.", "-o", tmp_path / "a.wav"], check=True)
    with wave.open(str(tmp_path / "a.wav")) as file:
        samples = numpy.frombuffer(file.readframes(file.getnframes()), "<i2").astype("f") / 32768
    expected = transformers.pipeline("automatic-speech-recognition", WHISPER)(samples)
    wav, webm = (tmp_path / "a.wav").read_bytes(), encoded(samples, "webm", "libopus")
    async with served(WHISPER) as (_, url, client), openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="a") as sdk:
        transcribe = sdk.audio.transcriptions.create
        asked = [transcribe(model=WHISPER, file=("a.wav", wav)) for _ in "ab"]
        whole, *texts = await asyncio.gather(client.execute("predict", wav), *asked)
        assert (whole, [each.text for each in texts]) == (expected, [expected["text"].strip()] * 2)
        verbose = await transcribe(
            model=WHISPER,
            file=("a.webm", webm),
            language="en",
            response_format="verbose_json",
            timestamp_granularities=["word"],
        )
        with pytest.raises(openai.BadRequestError, match="is not one for this route"):
            await sdk.completions.create(model=WHISPER, prompt="a")
        with pytest.raises(openai.BadRequestError, match="the audio's 5 bytes are damaged, or are not WAV"):
            await transcribe(model=WHISPER, file=("a.wav", b"hello"))
    assert "open the window" in verbose.text == verbose.segments[0].text
    assert " ".join(each.word for each in verbose.words) == verbose.text
    assert (verbose.language, verbose.duration) == ("english", pytest.approx(len(samples) / 16_000, abs=0.1))


@pytest.mark.parametrize(
    ("container", "codec"), [("wav", "pcm_s24le"), ("flac", "flac"), ("mp3", "mp3"), ("ogg", "libopus"), ("mp4", "aac")]
)
def test_audio_keeps_its_pitch_its_loudness_and_its_length_in_any_format(container, codec):
    tone = (numpy.sin(numpy.arange(32_000) * 2 * numpy.pi * 440 / 16_000) / 4).astype("f")
    samples = decode_audio(file := encoded(tone, container, codec), 16_000, 3)
    assert (len(samples), samples.std()) == pytest.approx((len(tone), tone.std()), rel=0.05)
    assert abs(numpy.fft.rfft(samples[:16_000])).argmax() == 440
    with pytest.raises(aiodag.InvalidInputError, match="longer than the limit of 1 s"):
        decode_audio(file, 16_000, 1)


def test_mp3_files_that_were_joined_or_padded_are_heard_whole():
    file = encoded(numpy.zeros(32_000, "f"), "mp3", "mp3")
    assert len(decode_audio(file + file + bytes(2000), 16_000, 9)) == pytest.approx(64_000, rel=0.05)


def test_the_flags_of_the_command_reach_a_model(bert):
    def plan(*flags):
        return CliRunner().invoke(cli.app, ["plan", "--model", bert, *flags]).output

    assert re.search(r"TextPipeline.*threads=3.*replicas=2", plan("--replicas=2", "--threads=3", "--device=cpu"))
    assert "cannot be served for the task 'image-classification'" in plan("--task=image-classification")
    assert "try --replicas" in plan("--ranks=2")
    assert re.search(r"--stages is ignored.*TextPipeline", plan("--stages=2"), re.DOTALL)


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.wav").write_bytes(encoded(numpy.zeros(16_000, "f"), "wav", "pcm_s16le"))
    with pytest.raises(aiodag.InvalidInputError, match="are not WAV"):
        decode_audio(b"ffconcat version 1.0\nfile a.wav\n", 16_000, 3)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    torch.manual_seed(0)
    folder, config = tmp_path_factory.mktemp("bert"), tiny_config("bert", num_hidden_layers=1, initializer_range=0.1)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


async def test_a_pipeline_has_replicas_and_is_not_padded_where_that_would_show(bert, passes):
    texts, pipeline = ["one", "two", "a longer one", "six"] * 3, transformers.pipeline("feature-extraction", bert)
    with aiodag.InputNode() as inp:
        graph = Pipeline.options(replicas=2).bind(bert).run.bind(inp)
    async with aiodag.compile(graph, launcher="inline") as dag:
        *results, wrong = await asyncio.gather(*map(dag.execute, [*texts, 7]), return_exceptions=True)
        assert dag.stats().actors["TextPipeline"].ready_replicas == 2
    assert_close(results, list(map(pipeline, texts)))
    assert isinstance(wrong, aiodag.InvalidInputError) and passes


async def test_a_model_that_would_answer_at_random_or_is_of_another_kind_is_refused(bert):
    with aiodag.InputNode() as inp:
        graph = Pipeline.bind(bert, "sentiment-analysis").run.bind(inp)
    with pytest.raises(aiodag.GraphError, match=r"lack classifier\.bias"):
        await aiodag.compile(graph, launcher="inline")
    with pytest.raises(aiodag.GraphError, match=r"'fil-mask'.*fill-mask"):
        Pipeline.bind(bert, "fil-mask")
    for declare in (Embedder.bind, LanguageModel):
        with pytest.raises(aiodag.GraphError, match="Declare it with Pipeline"):
            declare(bert)
    with pytest.raises(aiodag.GraphError, match="only a language model can be split over ranks"):
        Pipeline.options(ranks=2)


@pytest.mark.parametrize(
    ("model_type", "architecture", "task"),
    [
        ("bart", "BartForConditionalGeneration", "text2text-generation"),
        ("bart", "BartForSequenceClassification", "text-classification"),
        ("bert", "BertForMaskedLM", "fill-mask"),
        ("wav2vec2", "Wav2Vec2ForCTC", "automatic-speech-recognition"),
        ("detr", "DetrForObjectDetection", "object-detection"),
        ("dinov2", "Dinov2Model", "image-feature-extraction"),
        ("clip", "CLIPModel", "zero-shot-image-classification"),
        ("videomae", "VideoMAEForVideoClassification", None),
    ],
)
def test_the_task_follows_from_the_models_class(tmp_path, model_type, architecture, task):
    amend(tmp_path / "config.json", model_type=model_type, architectures=[architecture])
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": 0, "sampling_rate": 1}))
    with pytest.raises(aiodag.GraphError, match="no pipeline for that") if task is None else contextlib.nullcontext():
        assert find_task("a", tmp_path, None) == task


@pytest.mark.parametrize("sample", [20_000.0, float("nan")])
def test_samples_that_were_not_scaled_are_refused(sample):
    listener = SimpleNamespace(_window=480_000, _rate=16_000, _task="audio-classification")
    assert AudioPipeline._prepare(listener, Call(numpy.full(16_000, 1.2), {})).parameters == {}
    with pytest.raises(aiodag.InvalidInputError, match="divide 16-bit samples by 32768"):
        AudioPipeline._prepare(listener, Call(numpy.full(16_000, sample), {}))
