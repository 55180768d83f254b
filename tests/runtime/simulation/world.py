"""Joins a client's table and several workers' by links in memory, and makes one random move after another.

Each link keeps its order, and nothing else does. A move may deliver a frame, run a step of a call, submit or cancel a
request, kill or restart a worker, break the process groups, or take a step of a change of scale, an update or a close.
"""

import itertools
import random
from collections import defaultdict, deque

import aiodag
from aiodag.compiler.program import CLIENT, INPUT, fill
from aiodag.driver.requests import phases
from aiodag.driver.requests.limits import SharedLimits
from aiodag.protocol import frames
from aiodag.transport.streams import BROKEN_OFF
from tests.runtime.simulation.graphs import draw_plan, evaluate, input_parts
from tests.runtime.simulation.versions import CLIENT_ID, Version
from tests.runtime.simulation.worker import DROP_STATES, LINK_CLOSED

PLANS = 250
MOST_MOVES = 20_000


class Request(phases.RequestState):
    def __init__(self, number, is_streamed, failing_call):
        super().__init__()
        self.number = self.argument = number
        self.is_streamed, self.failing_call = is_streamed, failing_call
        self.outcomes, self.delivered, self.attempts = [], [], []
        self.was_cancelled = self.is_released = False


class World:
    def __init__(self, seed, client_module, worker_module):
        self.rng = rng = random.Random(seed)
        self.client_module, self.worker_module = client_module, worker_module
        self.plan = plan = draw_plan(seed % PLANS)
        self.is_ordered = plan.programs[0].ordered
        self.now, self.epoch, self.epochs = 0.0, 1, itertools.count(2)
        self.ids, self.worker_ids, self.loads = itertools.count(1), itertools.count(1), {}
        self.retries = 0 if self.is_ordered else rng.choice([0, 1, 2])
        self.max_inflight = rng.choice([1, 3, 100, 100])
        self.limits = {
            "max_inflight": self.max_inflight,
            "max_queued": rng.choice([None, None, 2]),
            "retries": self.retries,
        }
        self.links, self.workers, self.seen = defaultdict(deque), {}, set()
        self.requests, self.by_attempt, self.started_calls, self.sequences = [], {}, defaultdict(list), []
        self.to_submit = rng.randint(1, 8)
        faults = [self.cancel, self.cancel, self.kill, self.kill, self.break_groups]
        changes = [
            lambda: self.current.scale_up(),
            lambda: self.current.scale_down(),
            self.stage,
            self.stage,
            self.close,
        ]
        self.faults = [rng.choice(faults + changes * (seed % 2)) for _ in range(rng.randint(0, 3 + 2 * (seed % 2)))]
        if seed % 8 == 1:  # No kill explains the loss of a long sequence's states here.
            self.faults = [changes[1], rng.choice(changes)]
        self.sizes = rng.choice([[0], [0, 20 << 20], [20 << 20]])
        self.had_death = self.had_breakage = self.is_closed = self.is_staged = False
        self.ran_on, self.has_long_sequences = {}, seed % 4 == 1
        self.has_priorities = seed % 3 == 0 and not self.is_ordered
        self.shared = SharedLimits(self.max_inflight)
        self.versions = {1: Version(self, 1)}
        self.current = self.versions[1]

    def run(self):
        """Gives the features that this schedule has exercised."""
        # Some links and workers are much slower than others, or requests would rarely overtake each other.
        weights = defaultdict(lambda: self.rng.choice([0.03, 1, 1, 5]))
        fault_rate = self.rng.choice([0.003, 0.02, 0.1])
        for _ in range(MOST_MOVES):
            if not (moves := self.moves()):
                break
            self.now += 0.001
            # A fault is more likely while a stream is half delivered, which is a short time.
            is_streaming = any(each.delivered and not each.outcomes for each in self.requests)
            if self.faults and self.rng.random() < (0.3 if is_streaming else fault_rate):
                self.faults.pop()()
                owner = None
            else:
                ((owner, move, *arguments),) = self.rng.choices(moves, [weights[each[:2]] for each in moves])
                move(*arguments)
            self.workers[owner].perform() if owner in self.workers else self.perform()
        else:
            raise AssertionError("it never came to rest")
        self.check_nothing_is_left()
        return self.seen

    def moves(self):
        moves = [(link[1], self.deliver, link) for link, frames_on_it in self.links.items() if frames_on_it]
        moves += [(identity, *move) for identity, worker in self.workers.items() for move in worker.moves()]
        moves += [(None, *move) for version in self.versions.values() for move in version.moves()]
        moves += [
            (None, self.retire, each)
            for each in self.versions.values()
            if each is not self.current and each.has_finished
        ]
        if self.is_staged:
            may_switch = self.current.has_finished or not self.current.table.is_paused
            moves += [(None, self.switch)] * may_switch + [(None, self.discard)]
        moves += [(None, self.submit)] * bool(self.to_submit)
        if not (self.has_long_sequences and self.to_submit):
            moves += [(None, self.end_sequence, each) for each in self.sequences if not each.has_ended]
        return moves + [(None, self.form_groups)] * (self.epoch is None)

    def send(self, sender, receiver, frame):
        if receiver == CLIENT_ID or receiver in self.workers:
            self.links[sender, receiver].append(frame)

    def deliver(self, link):
        frame = self.links[link].popleft()
        if link[1] == CLIENT_ID:
            self.on_frame(link[0], *frame)
        else:
            self.workers[link[1]].on_frame(link[0], *frame)

    # The controller.

    def kill(self):
        if self.workers:
            self.had_death = True
            self.end_process(self.rng.choice(list(self.workers.values())))

    def end_process(self, dead):
        del self.workers[dead.id]
        for peer in (CLIENT_ID, *dead.live):
            self.links.pop((peer, dead.id), None)
            link = self.links[dead.id, peer]
            for _ in range(self.rng.randint(0, len(link))):  # What it had not flushed is lost.
                link.pop()
        for peer in dead.live - {CLIENT_ID}:
            self.send(dead.id, peer, (LINK_CLOSED,))
        dead.version.unreported.append(dead)

    def break_groups(self):
        self.had_breakage, self.epoch = True, None
        for version in self.versions.values():
            version.publish({})

    def form_groups(self):
        for version in self.versions.values():
            version.table.fail_broken("a transfer failed")
        self.epoch = next(self.epochs)
        for version in self.versions.values():
            version.publish({})

    def stage(self):
        """Begins an update. Without overlap, the version in service is paused meanwhile."""
        if not (self.is_staged or self.is_closed):
            self.is_staged = True
            if self.rng.random() < 0.5:
                self.current.table.share_limits(self.shared)
                self.current.table.pause()

    def discard(self):
        """The update has failed, or has been cancelled."""
        self.seen.update(["an update undone while requests waited"] if self.current.table.parked.size else [])
        self.is_staged = False
        self.current.table.resume()
        self.tidy()

    def switch(self):
        old, number = self.current, self.current.number + 1
        self.is_staged, self.versions[number] = False, Version(self, number)
        old.table.share_limits(self.shared)
        self.perform()
        self.current = self.versions[number]
        self.current.table.share_limits(self.shared)
        for request in old.table.withdraw_unstarted():
            assert not request.attempts, "a request that had started was moved"
            self.seen.add("a moved sequence" if request.sequence else "a moved request")
            request.phase, request.version, request.number = phases.NEW, self.current, next(self.ids)
            if request.sequence:
                request.sequence.client = self.current
            self.current.table.submit(request, request.sequence)

    def retire(self, version):
        assert not any(each.running for each in version.workers), "a version was stopped while one of its calls ran"
        version.table.end_sequences("the sequence's version was replaced")
        for worker in version.workers:
            self.end_process(worker)
        version.table.share_limits(None)
        del self.versions[version.number]
        self.tidy()

    def tidy(self):
        is_shared = len(self.versions) > 1 or self.current.table.is_paused
        self.current.table.share_limits(self.shared if is_shared else None)

    def close(self):
        self.is_closed, self.is_staged = True, False
        for table in [each.table for each in self.versions.values()]:
            table.abort(lambda: aiodag.ClosedError("the graph was closed"))

    # The user.

    def submit(self):
        rng, self.to_submit = self.rng, self.to_submit - 1
        if rng.random() < 0.15 or (self.has_long_sequences and not self.sequences):
            self.sequences.append(phases.SequenceState(-1 - len(self.sequences)))
        sequence = rng.choice(self.sequences) if self.sequences and rng.random() < 0.6 else None
        failing_call = rng.randint(1, len(self.plan.calls)) if rng.random() < 0.15 else None
        self.requests.append(request := Request(next(self.ids), self.plan.streams and rng.random() < 0.7, failing_call))
        request.joined, request.since, request.version = None, self.now, self.version_of(sequence)
        if self.has_priorities:
            request.priority, request.group = rng.choice([-1, 0, 0, 3]), rng.choice([0, 0, 1, 2])
        error = (table := request.version.table).refusal(sequence)
        may_displace = isinstance(error, aiodag.OverloadedError) and not (sequence and sequence.current)
        if error and not (may_displace and table.outranks_another(request.priority)):
            table.fail(request, error)
            return
        request.joined, pending = sequence, table.pending.items()
        table.submit(request, sequence)
        self.seen.update(["a request that gave up its place"] if any(e.phase is phases.QUEUED for e in pending) else [])
        if error:
            waiting = [*table.queue.items(), *table.parked.items()]
            table.shed()
            for refused in (each for each in waiting if each.phase is phases.RELEASED):
                assert refused.priority == max(each.priority for each in waiting), "a more urgent request was refused"
                refused.joined = None if refused.joined and not refused.joined.refusal else refused.joined
                self.seen.add("a request that was refused for a more urgent one")

    def version_of(self, sequence):
        if sequence and sequence.workers is None and sequence.current is None:
            sequence.client = self.current
        return sequence.client if sequence else self.current

    def end_sequence(self, sequence):
        self.version_of(sequence).table.end_sequence(sequence)

    def cancel(self):
        if unfinished := [each for each in self.requests if not each.outcomes]:
            (request := self.rng.choice(unfinished)).was_cancelled = True
            self.seen.add(f"a cancellation while {request.phase.name}")
            request.version.table.fail(request, aiodag.ClosedError("the request was cancelled"))

    def should_raise(self, state, call):
        return self.by_attempt[state.id].failing_call == call.number and (not call.streams or self.rng.random() < 0.5)

    def value_size(self):
        return self.rng.choice(self.sizes)

    # The client.

    def on_frame(self, worker, kind, route, attempt, edge, amount, payload):
        if route.deployment not in self.versions:
            return
        table = self.versions[route.deployment].table
        if (request := table.attempts.get(attempt)) is None:
            return
        if kind == frames.RELEASED:
            table.on_released(request, worker)
        elif request.phase > phases.FAILING or kind == frames.BEGIN:
            return
        elif kind == frames.ITEMS:
            (request.delivered if request.is_streamed else request.collected).append(payload)
            if request.is_streamed:
                table.on_delivery(request)
        elif kind == frames.FAILED:
            table.router.on_failure(worker)
            table.on_failed(request, payload, amount and request.is_streamed)
        elif kind == frames.END and amount == BROKEN_OFF:
            table.on_broken_off(request)
        else:
            if kind == frames.VALUE:
                self.plan.edges[edge].store(payload, request.values)
            table.on_ending(request)

    def perform(self):
        # A sequence that has ended may still be refused by a version that has stopped.
        for version in dict.fromkeys([*self.versions.values(), *(each.version for each in self.requests[-1:])]):
            self.perform_for(version)
        out = sum(bool(each.attempts) and not each.is_released for each in self.requests)
        assert out <= self.max_inflight, "more than max_inflight run"

    def perform_for(self, version):
        action_of, table = self.client_module.Action, version.table
        while table.actions:
            action, subject, detail = table.actions.popleft()
            if action is action_of.START:
                self.start(subject)
            elif action is action_of.CANCEL:
                for worker in detail[2]:
                    self.send(CLIENT_ID, worker, (frames.CANCEL, detail[1], detail[0], 0, 0, None))
            elif action is action_of.DROP_STATES:
                for worker in subject.workers:
                    self.send(CLIENT_ID, worker, (DROP_STATES, None, subject.number))
            elif action is action_of.SET_TIMER:
                version.timer = self.now + detail
            if action in (action_of.SUCCEED, action_of.FAIL):
                self.check_outcome(subject, detail)
            if action in (action_of.SUCCEED, action_of.RELEASE):
                assert subject.outcomes and not subject.is_released
                subject.is_released = True
                assert not self.running_calls(subject), "it was released while one of its calls ran"
        table.check_invariants()
        version.pinged += table.router.windows.due
        table.router.windows.due.clear()
        self.seen.update(["a full window"] if table.pending.size else [])

    def start(self, request):
        assert not request.outcomes and not request.delivered, "it ran again after the user had seen something"
        assert len(request.attempts) <= (0 if request.joined else self.retries)
        for earlier in (each for each in self.requests if request.joined and each.joined is request.joined):
            assert earlier.argument >= request.argument or earlier.outcomes == [None], "a sequence went on out of turn"
        owner = request.joined.number if request.joined else request.argument
        if (first := self.ran_on.get(owner)) is None:
            assert request.version is self.current, "a request started on a version that had been replaced"
        assert first in (None, request.route.deployment), "a request or a sequence saw two versions"
        self.ran_on[owner] = request.route.deployment
        request.attempts.append(request.attempt)
        request.values, request.collected, self.by_attempt[request.attempt] = {}, [], request
        for edge in (each for each in self.plan.edges if each.source == INPUT):
            parts = input_parts(edge, request.argument, request.joined and request.joined.number)
            frame = (frames.VALUE, request.route, request.attempt, edge.number, 0, parts)
            assert edge.receiver != CLIENT
            self.send(CLIENT_ID, request.route.peers[edge.receiver], frame)

    # The checks.

    def running_calls(self, request):
        return [each for live in self.workers.values() for each in live.running if each.request.id in request.attempts]

    def on_call_start(self, worker, state, call):
        request, started = self.by_attempt[state.id], self.started_calls[worker.id]
        assert not request.is_released, "a call started after its release"
        assert state.id == request.attempts[-1], "a call of a lost attempt started beside the retry"
        assert all(each.request.id == state.id for each in self.running_calls(request)), "a request ran twice at once"
        earlier = [each for attempt, each in started if attempt == state.id]
        assert call not in earlier
        due = [each for each in worker.program.calls if each.number < call.number and not each.maps]
        assert all(each in earlier for each in due), "a call started out of its bind order"
        if self.is_ordered and started:
            order = list(self.by_attempt)
            assert order.index(started[-1][0]) <= order.index(state.id), "requests ran out of order"
        started.append((state.id, call))

    def check_outcome(self, request, error):
        request.outcomes.append(error)
        assert len(request.outcomes) == 1
        expected = evaluate(self.plan, request.argument)
        assert not request.is_streamed or request.delivered == expected[: len(request.delivered)]
        self.seen.add(type(error).__name__ if error else "a retry" if request.attempts[1:] else "a success")
        if error is None:
            items = request.delivered if request.is_streamed else request.collected
            assert (items if self.plan.streams else fill(self.plan.output.template, request.values)) == expected
            assert request.failing_call is None or self.plan.calls[request.failing_call - 1].streams
            return
        is_explained = {
            ValueError: error.args == (request.failing_call,),
            aiodag.ActorDiedError: self.had_death
            and (request.joined or request.delivered or len(request.attempts) > self.retries),
            aiodag.CollectiveError: self.had_breakage,
            aiodag.ClosedError: request.was_cancelled or self.is_closed or "sequence" in str(error),
            aiodag.OverloadedError: not request.attempts,
        }
        assert is_explained[type(error)], error

    def check_nothing_is_left(self):
        table = self.current.table
        assert all(each.is_released for each in self.requests), "a request hangs"
        assert list(self.versions.values()) == [self.current] and not self.current.draining, "a drain never ends"
        assert not (table.admitted or table.queued or table.attempts or table.retry_queue.running or self.loads)
        for worker in self.workers.values():
            is_empty = worker.table.is_empty and not worker.queues.priorities
            assert is_empty and not (worker.running or worker.states), "a worker still holds something"
