"""The examples run as a user would run them."""

import asyncio
import json
import re
import runpy
import shutil
import subprocess
import sys
import wave
from collections import Counter

import openai
import pytest
import torch
from PIL import Image

import aiodag
from aiodag.client import Client
from tests.service.serving import serve_command
from tests.support import ROOT

SHARED_IMPORTS = {
    "pipeline_training.py": ["torch"],
    "sharded_training.py": ["torch"],
    "fan_out.py": ["transformers.pipelines"],
}


def run_python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("example", "printed"),
    [
        ("first_graph.py", ["['requests', 'between']"]),
        ("pipeline_training.py", ["the gradients match"]),
        ("sharded_training.py", ["the weights match"]),
        ("cascade.py", ["{'label': 'positive', 'by': 'word list'}", "{'label': 'negative', 'by': 'distilbert'}"]),
        ("fan_out.py", ["{'sentiment': 'positive', 'topic': 'food'}", "{'sentiment': 'negative', 'topic': 'billing'}"]),
    ],
)
def test_an_example_prints_the_right_answer(example, printed, preload):
    preload(*SHARED_IMPORTS.get(example, ()))
    assert run_python(ROOT / "examples" / example) == printed


async def test_the_tensor_parallel_example_serves_what_one_process_computes(tmp_path, preload):
    preload("torch")
    example, x = ROOT / "examples/tensor_parallel.py", torch.randn(3, 4)
    with serve_command(f"{example}:model", log=tmp_path / "log") as (_, url):
        async with Client(url) as client:
            with pytest.raises(aiodag.InvalidInputError, match="rows must have 4"):
                await client.execute("model", x=[1.0])
            result = await client.execute("model", x=x.tolist())
    torch.testing.assert_close(result, runpy.run_path(str(example))["in_one_process"](x))


def test_an_uploaded_picture_is_classified_tile_by_tile(tmp_path, preload):
    preload("transformers.models.resnet.modeling_resnet")
    picture = Image.effect_mandelbrot((896, 672), (-2, -1, 1, 1), 50).convert("RGB")
    picture.save(tmp_path / "whole.png")
    picture.crop((224, 224, 448, 448)).save(tmp_path / "part.png")
    with serve_command(f"{ROOT}/examples/tiles.py:tiles", log=tmp_path / "log") as (_, url):

        def curl(path, *words):
            return subprocess.check_output(["curl", "-s", *words, url + path], cwd=tmp_path, text=True)

        merged = json.loads(curl("/graphs/tiles", "-Fimage=@whole.png"))

        assert re.search(r"Classifier.*spread", json.loads(curl("/graphs/tiles"))["plan"])
        (alone,) = json.loads(curl("/graphs/tiles", "-Fimage=@part.png"))["tiles"]
        assert "not an image" in curl("/graphs/tiles", "-Fimage=@log")
    tiles = merged["tiles"]
    assert [(each["x"], each["y"]) for each in tiles] == [(x, y) for y in (0, 224, 448) for x in (0, 224, 448, 672)]
    assert (tiles[5]["label"], tiles[5]["score"]) == (alone["label"], pytest.approx(alone["score"], abs=1e-3))
    assert merged["labels"] == Counter(each["label"] for each in tiles)


def spoken(text, tmp_path):
    if not shutil.which("flite"):
        pytest.skip("no flite, which speaks the sentences")
    subprocess.run(["flite", "-voice", "slt", "-t", text, "-o", tmp_path / "speech.wav"], check=True)
    with wave.open(str(tmp_path / "speech.wav")) as file:
        return file.readframes(file.getnframes())


async def test_the_voice_assistant_speaks_its_answers_and_remembers_the_conversation(tmp_path):
    turns = [spoken(each, tmp_path) + bytes(32_000) for each in ("My name is Alice.", "What is my name?")]
    target = f"{ROOT}/examples/voice_assistant.py:assistant"
    with serve_command(target, "--launcher=inline", log=tmp_path / "log") as (_, url):
        async with Client(url) as client:
            items = await client.execute("assistant", audio=iter(turns), max_tokens=10)
    first, second = [at for at, each in enumerate(items) if "heard" in each]
    assert (first, items[second]["heard"]) == (0, "What is my name?")
    assert "Alice" in " ".join(each["said"] for each in items[second + 1 :])
    assert all(each["wav"].startswith(b"RIFF") and len(each["wav"]) > 10_000 for each in items if "said" in each)


async def test_speech_is_transcribed_while_it_arrives(tmp_path):
    first, second = (spoken(each, tmp_path) for each in ("The weather is very nice today.", "Please open the window."))
    items = []

    async def microphone():
        yield first
        while not items:  # The second sentence is not spoken until the first has been heard.
            yield bytes(2)
            await asyncio.sleep(0.05)
        yield second

    with serve_command(f"{ROOT}/examples/transcription.py:transcribe", log=tmp_path / "log") as (_, url):
        async with Client(url) as client:
            async for item in client.stream("transcribe", audio=microphone()):
                items.append((" ".join(re.findall(r"\w+", item["text"].lower())), item["is_final"]))
    assert items[0] == ("the weather is very nice today", False)
    assert items[-1] == ("the weather is very nice today please open the window", True)


async def test_long_speech_is_cut_at_a_pause_and_none_of_it_is_lost():
    transcribe, second = runpy.run_path(str(ROOT / "examples/transcription.py"))["transcribe"], 32_000
    audio = b"\x10" * 22 * second + bytes(second // 10) + b"\x10" * 10 * second
    chunks = [audio[at : at + 3001] for at in range(0, len(audio), 3001)]
    items = [item async for item in transcribe(chunks, whisper=lambda segment, language: segment)]
    finals = [item["text"] for item in items if item["is_final"]]
    assert (b"".join(finals), len(finals[0])) == (audio, 22 * second + second // 20)


async def test_the_retrieval_example_answers_from_its_documents_as_an_openai_model(tmp_path):
    # Inline, so that transformers is loaded once and not four times. The models' own tests use processes.
    with serve_command(f"{ROOT}/examples/retrieval.py:answer", "--launcher=inline", log=tmp_path / "log") as (_, url):
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
            question = [{"role": "user", "content": "At what time does the library close?"}]
            chunks = await client.chat.completions.create(model="answer", messages=question, stream=True)
            chunks = [chunk async for chunk in chunks]
            cut = await client.chat.completions.create(model="answer", messages=question, max_tokens=2)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 2)
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert chunks[0].sources == ["The library closes at 7 pm."]
    assert len(pieces) > 2
    assert "7" in "".join(pieces)
