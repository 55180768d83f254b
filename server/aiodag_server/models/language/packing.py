"""Puts the chunks that the scheduler chose into the arrays that the stages take."""

import itertools
from typing import Any

import numpy

from aiodag_server.models.language.batches import History, Picks
from aiodag_server.models.language.requests import Request
from aiodag_server.models.language.scheduler import Chunk, blocks_for

Chunks = list[Chunk[Request]]


def _integers(values: Any) -> Any:
    return numpy.array(values, numpy.int64)


def _joined(arrays: list[Any]) -> Any:
    return numpy.concatenate(arrays) if arrays else _integers(())


def pack_chunks(chunks: Chunks) -> tuple[Any, Any, Any]:
    """Return a batch's `tokens`, `chunks` and `tables`."""
    tables = numpy.zeros((len(chunks), blocks_for(max(chunk.end for chunk in chunks))), numpy.int64)
    for table, chunk in zip(tables, chunks, strict=True):
        table[: blocks_for(chunk.end)] = chunk.sequence.blocks[: blocks_for(chunk.end)]
    return (
        _joined([request.tokens[start:end] for request, start, end, _ in chunks]),
        _integers([(start, end - start, request.prompt_length) for request, start, end, _ in chunks]),
        tables,
    )


def scored_positions(chunk: Chunk[Request]) -> range:
    """Return the positions whose logits give the log probability of the prompt's next token."""
    request = chunk.sequence
    if request.unscored is None:
        return range(0)
    return range(max(chunk.start, request.unscored), min(chunk.end, request.prompt_length - 1))


def pack_picks(chunks: Chunks, scored: list[range], vocabulary: int, needs_histories: bool) -> Picks | None:
    """Return None if no logits are needed. `scored` has each chunk's scored positions."""
    ends = list(itertools.accumulate(chunk.end - chunk.start for chunk in chunks))
    sampled = [chunk.sequence for chunk in chunks if chunk.is_last]
    rows, targets = [end - 1 for chunk, end in zip(chunks, ends, strict=True) if chunk.is_last], []
    for chunk, end, positions in zip(chunks, ends, scored, strict=True):
        if positions:
            rows += [end - chunk.end + position for position in positions]
            targets.append(chunk.sequence.tokens[positions.start + 1 : positions.stop + 1])
    if not rows:
        return None
    penalized = [] if needs_histories else [(row, each) for row, each in enumerate(sampled) if each.distinct]
    biases = {
        row * vocabulary + token: bias for row, each in enumerate(sampled) for token, bias in each.biases().items()
    }
    masks = {row: mask for row, each in enumerate(sampled) if (mask := each.answer.mask) is not None}
    settings = [each.sampling for each in sampled]
    return Picks(
        rows=_integers(rows),
        settings=numpy.array(
            [(each.temperature, each.top_p, each.top_k, each.min_p, each.repetition_penalty) for each in settings],
            numpy.float32,
        ),
        seeds=_integers([each.seed for each in sampled]),
        targets=_joined(targets),
        alternatives=max((each.alternatives for chunk in chunks if (each := chunk.sequence.logprobs)), default=None),
        seen_cells=_joined([_integers(each.distinct) + row * vocabulary for row, each in penalized]),
        biased_cells=_integers(list(biases)),
        biases=numpy.array(list(biases.values()), numpy.float32),
        masked_rows=_integers(list(masks)),
        masks=numpy.array([numpy.frombuffer(each, numpy.uint8) for each in masks.values()]),
        histories=[
            History(_integers(each.tokens), each.prompt_length, each.capacity) for each in sampled if needs_histories
        ],
    )
