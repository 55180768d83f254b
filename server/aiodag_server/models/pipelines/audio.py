"""Turns an audio file into the samples that a model takes."""

import io
import itertools
from typing import Any

import numpy

import aiodag

_CONTAINERS = "wav,flac,mp3,ogg,aac,aiff,mov,matroska"
"""FFmpeg reads hundreds more. Some of those are playlists, which name other files and URLs."""


def decode_audio(field: str, data: bytes, rate: int, most_seconds: int) -> Any:
    """Return one channel of float32 samples, `rate` for each second."""
    import av

    pieces, count = [], 0
    try:
        with av.open(
            io.BytesIO(data), "r", options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore"
        ) as file:
            if not file.streams.audio:
                raise aiodag.InvalidInputError(f"{field}: the file has no sound track")
            # The channels are averaged here, because FFmpeg's mix of two equal ones is louder than either.
            resampler = av.AudioResampler("fltp", rate=rate)
            sources = itertools.chain(file.decode(audio=0), [None])  # The last one flushes the resampler.
            for frame in (each for source in sources for each in resampler.resample(source)):
                pieces.append(frame.to_ndarray().mean(0))
                if (count := count + frame.samples) > most_seconds * rate:
                    raise aiodag.InvalidInputError(f"{field}: the audio is longer than the limit of {most_seconds} s")
    except aiodag.InvalidInputError:
        raise
    except (av.FFmpegError, ValueError, OSError):
        raise aiodag.InvalidInputError(
            f"{field}: these {len(data)} bytes are damaged, or are not WAV, FLAC, MP3, Ogg, AAC, AIFF, MP4 or WebM"
        ) from None
    if not count:
        raise aiodag.InvalidInputError(f"{field}: the audio is empty")
    return numpy.concatenate(pieces)
