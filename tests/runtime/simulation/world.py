"""Joins a client's table and several workers' by links in memory, and makes one random move after another.

Each link keeps its order, and nothing else does. A move may deliver a frame, run a step of a call, submit or cancel a
request, kill or restart a worker, or break the process groups.
"""

import itertools
import random
from collections import defaultdict, deque

import aiodag
from aiodag.compiler.program import CLIENT, INPUT, fill
from aiodag.driver.requests import phases
from aiodag.driver.requests.graph_client import count_endings
from aiodag.driver.requests.routing import Router
from aiodag.protocol import frames
from aiodag.transport.streams import BROKEN_OFF
from tests.runtime.simulation.graphs import draw_plan, evaluate, input_parts
from tests.runtime.simulation.worker import DROP_STATES, LINK_CLOSED, Worker

CLIENT_ID = 0
PLANS = 250
MOST_MOVES = 20_000


class Request(phases.RequestState):
    def __init__(self, number, is_streamed, failing_call):
        super().__init__()
        self.number, self.is_streamed, self.failing_call = number, is_streamed, failing_call
        self.outcomes, self.delivered, self.attempts = [], [], []
        self.was_cancelled = self.is_released = False


class World:
    def __init__(self, seed, client_module, worker_module):
        self.rng = rng = random.Random(seed)
        self.client_module, self.worker_module = client_module, worker_module
        self.plan = plan = draw_plan(seed % PLANS)
        self.is_ordered = plan.programs[0].ordered
        self.now, self.timer, self.epoch, self.epochs = 0.0, None, 1, itertools.count(2)
        self.ids, self.worker_ids, self.loads = itertools.count(1), itertools.count(1), {}
        self.retries = 0 if self.is_ordered else rng.choice([0, 1, 2])
        self.max_inflight = rng.choice([1, 3, 100, 100])
        replicas = [actor._options.replicas for actor in plan.actors]
        window = None if self.is_ordered else rng.choice([None, 1, 2])
        router = Router(1, CLIENT_ID, [at for at, count in enumerate(replicas) if count > 1], self.loads, window)
        limits = {"max_inflight": self.max_inflight, "max_queued": rng.choice([None, None, 2]), "retries": self.retries}
        self.table = client_module.ClientTable(
            router, self.ids, lambda: self.now, endings=count_endings(plan), **limits
        )
        self.links, self.workers, self.members = defaultdict(deque), {}, [[] for _ in replicas]
        self.unreported, self.restarting, self.seen = [], [], set()
        self.requests, self.by_attempt, self.started_calls, self.sequences = [], {}, defaultdict(list), []
        self.to_submit = rng.randint(1, 8)
        self.faults = [
            rng.choice([self.cancel, self.cancel, self.kill, self.kill, self.break_groups]) for _ in range(3)
        ]
        del self.faults[rng.randint(0, 3) :]
        self.sizes = rng.choice([[0], [0, 20 << 20], [20 << 20]])
        self.had_death = self.had_breakage = False
        for place, count in enumerate(replicas):
            for _ in range(count):
                self.join(place)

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
        moves += [(None, self.report_death, each) for each in self.unreported]
        moves += [(None, self.restart, each) for each in self.restarting]
        moves += [(None, self.submit)] * bool(self.to_submit) + [(None, self.on_timer)] * (self.timer is not None)
        moves += [(None, self.table.end_sequence, each) for each in self.sequences if not each.has_ended]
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

    def join(self, place):
        identity, program = next(self.worker_ids), self.plan.programs[place]
        neighbours = [each for each in self.workers.values() if each.program.place in program.neighbours]
        self.workers[identity] = Worker(self, identity, program, {CLIENT_ID, *(each.id for each in neighbours)})
        for each in neighbours:
            each.live.add(identity)
        self.members[place].append(identity)
        self.publish({})

    def publish(self, deaths):
        self.table.on_membership([list(each) for each in self.members], self.epoch, deaths, None)

    def kill(self):
        if not self.workers:
            return
        self.had_death, dead = True, self.workers.pop(self.rng.choice(list(self.workers)))
        for peer in (CLIENT_ID, *dead.live):
            self.links.pop((peer, dead.id), None)
            link = self.links[dead.id, peer]
            for _ in range(self.rng.randint(0, len(link))):  # What it had not flushed is lost.
                link.pop()
        for peer in dead.live - {CLIENT_ID}:
            self.send(dead.id, peer, (LINK_CLOSED,))
        self.unreported.append(dead)

    def report_death(self, dead):
        self.unreported.remove(dead)
        self.members[dead.program.place].remove(dead.id)
        self.publish({dead.id: "it was killed"})
        self.restarting.append(dead.program.place)

    def restart(self, place):
        self.restarting.remove(place)
        self.join(place)

    def break_groups(self):
        self.had_breakage, self.epoch = True, None
        self.publish({})

    def form_groups(self):
        self.table.fail_broken("a transfer failed")
        self.epoch = next(self.epochs)
        self.publish({})

    # The user.

    def submit(self):
        rng, self.to_submit = self.rng, self.to_submit - 1
        if rng.random() < 0.15:
            self.sequences.append(phases.SequenceState(-1 - len(self.sequences)))
        sequence = rng.choice(self.sequences) if self.sequences and rng.random() < 0.6 else None
        failing_call = rng.randint(1, len(self.plan.calls)) if rng.random() < 0.15 else None
        self.requests.append(request := Request(next(self.ids), self.plan.streams and rng.random() < 0.7, failing_call))
        request.joined = None
        if error := self.table.refusal(sequence):
            self.table.fail(request, error)
        else:
            request.joined = sequence
            self.table.submit(request, sequence)

    def cancel(self):
        if unfinished := [each for each in self.requests if not each.outcomes]:
            (request := self.rng.choice(unfinished)).was_cancelled = True
            self.seen.add(f"a cancellation while {request.phase.name}")
            self.table.fail(request, aiodag.ClosedError("the request was cancelled"))

    def should_raise(self, state, call):
        return self.by_attempt[state.id].failing_call == call.number and (not call.streams or self.rng.random() < 0.5)

    def value_size(self):
        return self.rng.choice(self.sizes)

    # The client.

    def on_timer(self):
        self.now, self.timer = max(self.now, self.timer), None
        self.table.on_timer()

    def on_frame(self, worker, kind, route, attempt, edge, amount, payload):
        table = self.table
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
            table.on_failed(request, payload, amount and request.is_streamed)
        elif kind == frames.END and amount == BROKEN_OFF:
            table.on_broken_off(request)
        else:
            if kind == frames.VALUE:
                self.plan.edges[edge].store(payload, request.values)
            table.on_ending(request)

    def perform(self):
        action_of = self.client_module.Action
        while self.table.actions:
            action, subject, detail = self.table.actions.popleft()
            if action is action_of.START:
                self.start(subject)
            elif action is action_of.CANCEL:
                for worker in detail[2]:
                    self.send(CLIENT_ID, worker, (frames.CANCEL, detail[1], detail[0], 0, 0, None))
            elif action is action_of.DROP_STATES:
                for worker in subject.workers:
                    self.send(CLIENT_ID, worker, (DROP_STATES, None, subject.number))
            elif action is action_of.SET_TIMER:
                self.timer = self.now + detail
            if action in (action_of.SUCCEED, action_of.FAIL):
                self.check_outcome(subject, detail)
            if action in (action_of.SUCCEED, action_of.RELEASE):
                assert subject.outcomes and not subject.is_released
                subject.is_released = True
                assert not self.running_calls(subject), "it was released while one of its calls ran"
        self.table.check_invariants()
        assert sum(bool(each.attempts) and not each.is_released for each in self.requests) <= self.max_inflight
        self.seen.update(["a full window"] if self.table.pending else [])

    def start(self, request):
        assert not request.outcomes and not request.delivered, "it ran again after the user had seen something"
        assert len(request.attempts) <= (0 if request.joined else self.retries)
        for earlier in (each for each in self.requests if request.joined and each.joined is request.joined):
            assert earlier.number >= request.number or earlier.outcomes == [None], "a sequence went on out of turn"
        request.attempts.append(request.attempt)
        request.values, request.collected, self.by_attempt[request.attempt] = {}, [], request
        for edge in (each for each in self.plan.edges if each.source == INPUT):
            parts = input_parts(edge, request.number, request.joined and request.joined.number)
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
        expected = evaluate(self.plan, request.number)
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
            aiodag.ClosedError: request.was_cancelled or "sequence" in str(error),
            aiodag.OverloadedError: not request.attempts,
        }
        assert is_explained[type(error)], error

    def check_nothing_is_left(self):
        table = self.table
        assert all(each.is_released for each in self.requests), "a request hangs"
        assert not (table.admitted or table.queued or table.attempts or table.retry_queue.running or self.loads)
        for worker in self.workers.values():
            assert worker.table.is_empty and not (worker.running or worker.states), "a worker still holds something"
