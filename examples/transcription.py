"""Live transcription with Whisper. The text so far comes back while the audio is still arriving.

The audio is 16-bit mono at 16 kHz, with no header. On Linux, this transcribes the microphone:

aiodag serve examples/transcription.py:transcribe
arecord -q -t raw -f S16_LE -r 16000 | aiodag call transcribe audio=@-
"""

from collections.abc import AsyncIterator
from typing import Literal

import numpy

import aiodag

MODEL = "openai/whisper-tiny"
RATE = 16_000
SECOND = 2 * RATE
"""A second of audio takes this many bytes."""
LONGEST_SEGMENT = 25 * SECOND
"""Whisper hears at most 30 s at once."""
SILENCE = 100
"""Whisper invents words for audio that is never louder than this."""


def samples_of(audio: bytes) -> numpy.ndarray:
    return numpy.frombuffer(audio, "<i2", len(audio) // 2).astype(numpy.float32)


def last_pause(audio: bytes) -> int:
    """Gives the place of the quietest tenth of a second near the segment's end, so that no word is cut."""
    start = LONGEST_SEGMENT - 5 * SECOND
    loudness = numpy.abs(samples_of(audio[start:LONGEST_SEGMENT])).reshape(50, -1).mean(1)
    return start + int(loudness.argmin()) * SECOND // 10 + SECOND // 20


@aiodag.actor(threads=2)
class Whisper:
    def __init__(self) -> None:
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        self.processor = WhisperProcessor.from_pretrained(MODEL)
        self.model = WhisperForConditionalGeneration.from_pretrained(MODEL)

    @aiodag.batch(max_size=8)
    def hear(self, segments: list[bytes], languages: list[str]) -> list[str]:
        waves = [samples_of(each) for each in segments]
        inputs = self.processor(
            [each / 32768 for each in waves], sampling_rate=RATE, return_tensors="pt", return_attention_mask=True
        )
        texts = self.processor.batch_decode(self.model.generate(**inputs, language=languages), skip_special_tokens=True)
        return [text.strip() if wave.max(initial=0) > SILENCE else "" for text, wave in zip(texts, waves, strict=True)]


with aiodag.InputNode() as inp:
    hearing = Whisper.bind().hear.bind(inp.segment, inp.language)


@aiodag.flow(whisper=hearing)
async def transcribe(
    whisper: aiodag.Dag, audio: AsyncIterator[bytes], language: Literal["en", "de", "es", "fr", "ja", "zh"] = "en"
) -> AsyncIterator[dict]:
    """Each item has a segment's text. A later item replaces it, unless it is final."""
    segment, heard, draft = bytearray(), 0, None
    async for chunk in audio:
        segment += chunk
        if draft and draft.done():
            yield {"text": await draft, "is_final": False}
            draft = None
        while len(segment) >= LONGEST_SEGMENT:
            if draft:
                draft.cancel()
            pause, heard, draft = last_pause(segment), 0, None
            yield {"text": await whisper.execute(segment=bytes(segment[:pause]), language=language), "is_final": True}
            del segment[:pause]
        # One draft at a time, so that a busy model gives fewer drafts and does not fall behind.
        if draft is None and len(segment) >= heard + SECOND:
            draft, heard = whisper.execute(segment=bytes(segment), language=language), len(segment)
    if draft:
        draft.cancel()
    if len(segment) > 1:
        yield {"text": await whisper.execute(segment=bytes(segment), language=language), "is_final": True}
