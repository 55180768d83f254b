"""A voice assistant. It hears each utterance, remembers the conversation, and speaks while the model still writes.

Its input is 16-bit mono audio at 16 kHz, with no header. Each turn gives what it heard, and then each sentence of its
answer as a text and as a WAV file. It speaks with the program `flite`, which must be installed.

aiodag serve examples/voice_assistant.py:assistant
arecord -q -t raw -f S16_LE -r 16000 | aiodag call assistant audio=@-
"""

import re
import subprocess
import tempfile
from collections.abc import AsyncIterator

import numpy

import aiodag
from aiodag_server.models import LanguageModel, Pipeline

PROMPT = "You are a friendly voice assistant. Answer in short sentences."
FRAME = 3200
"""A tenth of a second takes this many bytes."""
SILENCE, PAUSE_FRAMES, MOST_FRAMES = 500, 6, 250


@aiodag.actor
class Voice:
    async def sentences(self, pieces: AsyncIterator[str]) -> AsyncIterator[str]:
        rest = ""
        async for piece in pieces:
            *complete, rest = re.split(r"(?<=[.!?])\s+", rest + piece)
            for sentence in complete:
                yield sentence
        if rest.strip():
            yield rest

    def speak(self, sentence: str) -> dict:
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            subprocess.run(["flite", "-voice", "slt", "-f", "-", "-o", file.name], input=sentence.encode(), check=True)
            return {"said": sentence, "wav": file.read()}


ears = Pipeline.options(name="ears").bind("openai/whisper-tiny", parameters={"language": "en"})
model, voice = LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct").actor, Voice.bind()

with aiodag.InputNode() as inp:
    hear = ears.run.bind(inp)["text"]

with aiodag.InputNode() as inp:
    pieces = model.chat.bind(inp.messages, inp.max_tokens, temperature=0)
    answer = voice.speak.bind(voice.sentences.bind(aiodag.whole(pieces)))


async def utterances(audio: AsyncIterator[bytes]) -> AsyncIterator[numpy.ndarray]:
    """Cuts the audio at its pauses, and leaves out the silence between them."""
    pending, frames, quiet = bytearray(), [], 0
    async for chunk in audio:
        pending += chunk
        while len(pending) >= FRAME:
            frame = numpy.frombuffer(pending[:FRAME], "<i2").astype(numpy.float32)
            del pending[:FRAME]
            quiet = 0 if numpy.abs(frame).max() > SILENCE else quiet + 1
            if frames or not quiet:
                frames.append(frame / 32768)
            if frames and (quiet >= PAUSE_FRAMES or len(frames) >= MOST_FRAMES):
                yield numpy.concatenate(frames)
                frames = []
    if frames:
        yield numpy.concatenate(frames)


@aiodag.flow(hear=hear, answer=answer)
async def assistant(hear: aiodag.Dag, answer: aiodag.Dag, audio: AsyncIterator[bytes], max_tokens: int = 48):
    history = [{"role": "system", "content": PROMPT}]
    async for samples in utterances(audio):
        heard, said = (await hear.execute(samples)).strip(), []
        yield {"heard": heard}
        history.append({"role": "user", "content": heard})
        async for sentence in answer.stream(messages=history, max_tokens=max_tokens):
            said.append(sentence["said"])
            yield sentence
        history.append({"role": "assistant", "content": " ".join(said)})
