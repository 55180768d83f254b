"""A simulated worker. It does around its table what the engine does, one small step at a time."""

from collections import defaultdict, deque

from aiodag.compiler.program import CLIENT, OpKind
from aiodag.protocol import frames
from aiodag.transport.streams import BROKEN_OFF, FINISHED
from tests.runtime.simulation.graphs import SKIPPED, apply, apply_to_items

LINK_CLOSED = "the link has closed"
DROP_STATES = "drop states"


class Held:
    """What the engine keeps beside the table's state."""

    def __init__(self):
        self.values, self.items, self.endings = {}, defaultdict(list), {}


class Running:
    def __init__(self, step, request):
        self.step, self.request, self.taken, self.unsent = step, request, 0, deque()


class Worker:
    def __init__(self, world, identity, program, live):
        self.world, self.id, self.program, self.live = world, identity, program, live
        self.module = module = world.worker_module
        steps = [module.Step(call, program) for call in program.calls]
        self.queues = module.Queues()
        self.table = module.WorkerTable(program, steps, self.queues, live, lambda: world.now)
        self.held, self.running, self.states = {}, [], set()
        self.spawned = []
        """These calls have left the table's queues, and wait for their task or their batch to begin."""

    def moves(self):
        moves = (
            [(self.take_next,)] if self.queues.immediate or self.queues.ready or self.queues.prioritized.size else []
        )
        moves += [(self.begin_spawned, each) for each in self.spawned]
        return moves + [(self.go_on, each) for each in self.running if self.can_go_on(each)]

    def is_active(self, request):
        return request.phase is self.module.ACTIVE

    def send(self, request, place, kind, edge=0, amount=0, payload=None):
        self.world.send(self.id, request.route.peers[place], (kind, request.route, request.id, edge, amount, payload))

    def on_frame(self, peer, kind, route=None, attempt=0, number=0, amount=0, payload=None):
        table = self.table
        if kind is LINK_CLOSED:
            self.live.discard(peer)
            table.on_peer_lost(peer)
        elif kind is DROP_STATES:
            self.states.discard(attempt)
        elif kind == frames.CREDIT:
            table.on_credit((number, peer, route.epoch), amount)
        else:
            if (request := table.requests.get(attempt)) is None:
                request = self.module.RequestState(table, attempt, route)
                self.held[attempt] = Held()
                # CONTEXT is the first frame on every link.
                table.on_priority(
                    request, self.world.by_attempt[attempt].priority, self.world.by_attempt[attempt].group
                )
            held, edge = self.held[attempt], self.world.plan.edges[number]
            if kind == frames.CANCEL:
                table.on_cancel(request, peer)
            elif kind == frames.VALUE:
                edge.store(payload, held.values)
                table.on_value(request, edge, amount, SKIPPED in payload)
            elif kind == frames.ITEMS:
                held.items[number].append(payload)
            elif self.is_active(request):
                if kind == frames.END:
                    held.endings[number] = amount
                table.on_stream(request, kind == frames.END and amount == FINISHED)

    def take_next(self):
        queues = self.queues
        assert not (queues.ready and queues.prioritized.size)
        if queue := queues.immediate or queues.ready:
            step, request = queue.popleft()
        else:
            step, request = queues.prioritized.pop()
            assert all(request.priority <= each.priority for _, each in queues.prioritized.items()), (
                "a call was overtaken"
            )
        if step.call.op is not OpKind.DEF:
            self.spawned.append((step, request))
            if step.call.op is OpKind.BATCH:
                self.table.acknowledge(request)
        elif running := self.begin(step, request):
            self.go_on(running)

    def begin_spawned(self, spawned):
        self.spawned.remove(spawned)
        self.begin(*spawned)

    def begin(self, step, request):
        call = step.call
        if not self.table.start(request, step):
            self.world.seen.update(["a held call"] if self.is_active(request) else [])
            return None
        self.world.on_call_start(self, request, call)
        self.running.append(running := Running(step, request))
        values = self.held[request.id].values
        if call.states:
            self.states.add(values[self.program.sequence_slot] or request.id)
        if call.streams and not call.maps:
            running.unsent += apply(call, values)
        self.write(running, frames.BEGIN)
        return running

    def can_go_on(self, running):
        if not (running.step.call.maps and self.is_active(running.request)) or running.unsent:
            return True
        held = self.held[running.request.id]
        return all(len(held.items[edge]) > running.taken or edge in held.endings for edge in running.step.call.maps)

    def go_on(self, running):
        request, call = running.request, running.step.call
        if not self.is_active(request):
            return self.finish(running, None)
        held = self.held[request.id]
        if self.world.should_raise(request, call):
            follows_items = call.number in self.program.feeders
            self.send(request, CLIENT, frames.FAILED, 0, follows_items, ValueError(call.number))
            self.write(running, frames.END, BROKEN_OFF) if follows_items else self.table.abort(request)
            return self.finish(running, None)
        if running.unsent:
            return self.write(running, frames.ITEMS, 0, running.unsent.popleft())
        if call.maps and all(len(held.items[edge]) > running.taken for edge in call.maps):
            row = [held.items[edge][running.taken] for edge in call.maps]
            running.unsent += apply_to_items(call, held.values, self.world.plan.edges, row)
            running.taken += 1
            return None
        if any(held.endings.get(edge) == BROKEN_OFF for edge in call.maps):
            self.write(running, frames.END, BROKEN_OFF)
            return self.finish(running, None)
        self.write(running, frames.END, FINISHED)
        self.emit(running, None if call.streams else apply(call, held.values))
        return self.finish(running, running.step)

    def write(self, running, kind, amount=0, item=None):
        held = self.held[running.request.id]
        for edge in (each for each in running.step.edges if each.stream):
            if edge.receiver != edge.sender:
                self.send(running.request, edge.receiver, kind, edge.number, amount, item)
            elif kind == frames.ITEMS:
                held.items[edge.number].append(item)
            elif kind == frames.END:
                held.endings[edge.number] = amount

    def emit(self, running, result):
        request = running.request
        for edge in (each for each in running.step.edges if not each.stream):
            parts = [result] * len(edge.slots)
            if edge.receiver == edge.sender:
                edge.store(parts, self.held[request.id].values)
                continue
            size = self.world.value_size() if parts and edge.receiver != CLIENT else 0
            self.send(request, edge.receiver, frames.VALUE, edge.number, size, parts)
            if size:
                self.table.on_sent(request, edge, size)

    def finish(self, running, step):
        self.running.remove(running)
        self.table.finish(running.request, step)

    def perform(self):
        while self.table.actions:
            action, request, details = self.table.actions.popleft()
            if action is self.module.Action.SEND:
                place, kind, edge, amount = details
                self.send(request, place, kind, edge, amount)
            elif action is self.module.Action.FREE:
                self.states.discard(request.id)
        self.held = {attempt: self.held[attempt] for attempt in self.table.requests}
        self.table.check_invariants()
