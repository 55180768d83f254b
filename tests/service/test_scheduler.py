"""The engine's scheduler, against a cache that only records which tokens each slot was computed from."""

import random
from collections import Counter, deque

import pytest

from aiodag_server.models.language.batches import BLOCK_TOKENS, Limits
from aiodag_server.models.language.scheduler import Scheduler, Sequence


def scheduler_of(blocks, stages=1, batch_tokens=64, free_padding=10_000):
    return Scheduler(Limits(blocks * BLOCK_TOKENS, batch_tokens, 100_000, free_padding), stages)


def added(scheduler, tokens, priority=0):
    scheduler.add(sequence := Sequence(tokens, priority))
    return sequence


def step(scheduler):
    """Runs one batch, and gives its chunks by sequence."""
    scheduler.complete(chunks := scheduler.schedule())
    for chunk in chunks:
        if chunk.is_last:
            chunk.sequence.tokens.append(0)
    return {chunk.sequence: (chunk.start, chunk.end) for chunk in chunks}


def run_in(cache, chunks):
    """As in a layer, all chunks write before any reads."""

    def slot(chunk, position):
        return chunk.sequence.blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS

    for chunk in chunks:
        cache |= {slot(chunk, at): chunk.sequence.tokens[: at + 1] for at in range(chunk.start, chunk.end)}
    for chunk in chunks:
        assert all(cache[slot(chunk, at)] == chunk.sequence.tokens[: at + 1] for at in range(chunk.end))


def test_any_work_reads_only_its_own_keys_and_ends_with_every_block_free():
    seen = Counter()
    for seed in range(150):
        chance, cache, flights, lengths = random.Random(seed), {}, deque(), {}
        stages = chance.randint(1, 4)
        scheduler = scheduler_of(chance.randint(7, 20), stages, chance.choice([3, 20, 64]), chance.choice([0, 500]))
        stems, arrivals = [chance.choices(range(9), k=64) for _ in range(2)], 12
        for _ in range(10_000):
            if arrivals and chance.random() < 0.3:
                prompt = chance.choice(stems)[: chance.randint(1, 64)] + chance.choices(
                    range(9), k=chance.randint(0, 8)
                )
                lengths[added(scheduler, prompt, chance.choice([0, 0, -1, 1]))] = len(prompt) + chance.randint(1, 40)
                arrivals -= 1
            if lengths and chance.random() < 0.01:
                scheduler.remove(cancelled := chance.choice(list(lengths)))
                del lengths[cancelled]
            while len(flights) < stages and (chunks := scheduler.schedule()):
                run_in(cache, chunks)
                flights.append(chunks)
            assert flights or not lengths, f"seed {seed} is stuck"
            if not (flights or arrivals):
                break
            if chance.random() < 0.005:
                while flights:
                    scheduler.complete(flights.popleft())
                scheduler.forget_cache()
                cache.clear()
                seen["losses"] += 1
            elif flights:
                scheduler.complete(chunks := flights.popleft())
                for sequence, _, end, is_last in chunks:
                    if is_last and sequence in lengths:
                        assert end == len(sequence.tokens), "a token was sampled twice"
                        sequence.tokens.append(chance.randrange(2))
                        if len(sequence.tokens) == lengths[sequence]:
                            scheduler.remove(sequence)
                            del lengths[sequence]
        assert (arrivals, lengths, len(scheduler), scheduler.allocator.used) == (0, {}, 0, 0), seed
        assert len(set(scheduler.allocator.take(scheduler.allocator.total))) == scheduler.allocator.total
        seen.update(preemptions=scheduler.preemptions, reused=scheduler.reused_tokens)
    assert min(seen["losses"], seen["preemptions"], seen["reused"]) > 20


def test_a_prompt_that_comes_twice_at_once_is_computed_once():
    scheduler = scheduler_of(8)
    first, second = added(scheduler, range(40)), added(scheduler, range(40))
    assert (step(scheduler), scheduler.allocator.used) == ({first: (0, 40), second: (32, 40)}, 4)


def test_a_long_prompt_goes_in_chunks_between_the_others_tokens():
    scheduler = scheduler_of(30)
    short = added(scheduler, [1])
    step(scheduler)
    long = added(scheduler, range(150))
    assert [step(scheduler) for _ in "ab"] == [{short: (1, 2), long: (0, 63)}, {short: (2, 3), long: (63, 126)}]


def test_the_newest_is_preempted_and_an_urgent_one_does_not_wait_for_room():
    scheduler = scheduler_of(2)
    old, new = added(scheduler, [1] * 16), added(scheduler, [2] * 16)
    assert [list(step(scheduler)) for _ in "ab"] == [[old, new], [old]]
    urgent = added(scheduler, [3] * 20, priority=-1)
    assert (step(scheduler), scheduler.waiting) == ({urgent: (0, 20)}, [old, new])


@pytest.mark.parametrize("stages", [2, 4])
def test_every_stage_gets_an_equal_batch(stages):
    scheduler = scheduler_of(20, stages)
    for token in range(8):
        added(scheduler, [token])
    step(scheduler)
    assert [len(scheduler.schedule()) for _ in range(stages + 1)] == [8 // stages] * stages + [0]


def test_short_sequences_are_not_padded_to_a_very_long_one():
    scheduler = scheduler_of(200, batch_tokens=2000, free_padding=100)
    long, short = added(scheduler, range(1000)), [added(scheduler, [token] * 5) for token in range(9)]
    assert [list(step(scheduler)) for _ in range(4)] == [[long], short] * 2
