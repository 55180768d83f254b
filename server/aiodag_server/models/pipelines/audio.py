"""Turns an audio file into the samples that a model takes."""

import io
from collections.abc import Iterator
from typing import Any

import numpy

import aiodag

_CONTAINERS = "wav,flac,mp3,ogg,aac,aiff,mov,matroska"
"""FFmpeg reads hundreds more. Some of those are playlists, which name other files and URLs."""
_MOST_SKIPPED = 20


def decode_audio(data: bytes, rate: int, most_seconds: int) -> Any:
    """Return one channel of float32 samples, `rate` for each second."""
    import av

    pieces, count, options = [numpy.zeros(0, numpy.float32)], 0, {"format_whitelist": _CONTAINERS}
    try:
        with av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore") as file:
            if not file.streams.audio:
                raise aiodag.InvalidInputError("the audio file has no sound track")
            for frame in _resampled(av, file, rate):
                # The channels are averaged here, because FFmpeg's mix of two equal ones is louder than either.
                pieces.append(frame.to_ndarray().mean(0))
                if (count := count + frame.samples) > most_seconds * rate:
                    raise aiodag.InvalidInputError(f"the audio is longer than the limit of {most_seconds} s")
    except aiodag.InvalidInputError:
        raise
    except (av.FFmpegError, ValueError, OSError):
        raise aiodag.InvalidInputError(
            f"the audio's {len(data)} bytes are damaged, or are not WAV, FLAC, MP3, Ogg, AAC, AIFF, MP4 or WebM"
        ) from None
    return numpy.concatenate(pieces)


def _resampled(av: Any, file: Any, rate: int) -> Iterator[Any]:
    """As players do, it skips a few packets that are not sound, such as a tag where two files were joined."""
    resampler, skipped = av.AudioResampler("fltp", rate=rate), 0
    for packet in file.demux(audio=0):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if (skipped := skipped + 1) > _MOST_SKIPPED:
                raise
        else:
            yield from (each for frame in frames for each in resampler.resample(frame))
    yield from resampler.resample(None)
