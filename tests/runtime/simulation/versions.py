"""A simulated version of the graph has a client's table and workers of its own. It can be scaled, and replaced."""

from aiodag.driver.requests.graph_client import count_endings
from aiodag.driver.requests.routing import Router
from tests.runtime.simulation.worker import Worker

CLIENT_ID = 0


class Version:
    def __init__(self, world, number):
        self.world, self.number, plan, rng = world, number, world.plan, world.rng
        windows = [0 if world.is_ordered else rng.choice([0, 1, 2]) for _ in plan.programs]
        router = Router(number, CLIENT_ID, world.loads, windows)
        self.table = world.client_module.ClientTable(
            router, world.ids, lambda: world.now, endings=count_endings(plan), **world.limits
        )
        self.members, self.asleep, self.timer = [[] for _ in plan.programs], set(), None
        self.draining, self.unreported, self.starting, self.pinged = [], [], [], []
        for place, actor in enumerate(plan.actors):
            for _ in range(actor._options.replicas):
                self.join(place)

    @property
    def workers(self):
        return [each for each in self.world.workers.values() if each.version is self]

    def moves(self):
        table, windows = self.table, self.table.router.windows
        moves = [(self.report_death, each) for each in self.unreported]
        moves += [(self.start, each) for each in self.starting]
        moves += [(self.stop, each) for each in self.draining if not table.uses(each.id)]
        moves += [(self.answer_ping, each) for each in self.pinged]
        moves += [(self.on_timer,)] * (self.timer is not None)
        moves += [(table.end_rest,)] * bool(table.pending.size and windows._resting)
        if table.pending.size or table.retry_queue.waiting:
            moves += [(self.starting.append, each) for each in self.asleep if each not in self.starting]
        if table.shared and table.queue.size and table.is_ready and table.shared.has_room(table, table.first_rank):
            moves.append((table.look_for_room,))
        return moves

    def publish(self, deaths):
        members = [list(each) for each in self.members]
        self.table.on_membership(members, self.world.epoch, deaths, None, set(self.asleep))

    def join(self, place):
        world, program = self.world, self.world.plan.programs[place]
        identity = next(world.worker_ids)
        neighbours = [each for each in self.workers if each.program.place in program.neighbours]
        world.workers[identity] = Worker(world, identity, program, {CLIENT_ID, *(each.id for each in neighbours)})
        world.workers[identity].version = self
        for each in neighbours:
            each.live.add(identity)
        self.members[place].append(identity)
        self.asleep.discard(place)
        self.publish({})

    def start(self, place):
        self.starting.remove(place)
        self.join(place)

    def report_death(self, dead):
        self.unreported.remove(dead)
        if dead.id in (members := self.members[dead.program.place]):
            members.remove(dead.id)
            self.starting.append(dead.program.place)
        self.draining = [each for each in self.draining if each is not dead]
        self.publish({dead.id: "it was killed"})

    def scale_up(self):
        self.world.seen.add("a new replica")
        self.starting.append(self.world.rng.randrange(len(self.members)))

    def scale_down(self):
        if serving := [each for each in self.workers if each.id in self.members[each.program.place]]:
            self.draining.append(leaving := self.world.rng.choice(serving))
            self.members[place := leaving.program.place].remove(leaving.id)
            if not (self.members[place] or place in self.starting):
                self.asleep.add(place)
                self.world.seen.add("no replica")
            self.world.seen.update(["a draining replica"] if self.table.uses(leaving.id) else [])
            self.publish({})

    def stop(self, worker):
        """Nothing may fail for this, so it does not count as a death."""
        self.draining.remove(worker)
        if worker.id in self.world.workers:
            assert not worker.running, "a replica was stopped while one of its calls ran"
            self.world.end_process(worker)

    def answer_ping(self, worker):
        self.pinged.remove(worker)
        self.table.on_pong(worker, self.world.rng.choice([0, 0, 5]))

    def on_timer(self):
        self.world.now, self.timer = max(self.world.now, self.timer), None
        self.table.on_timer()

    @property
    def has_finished(self):
        return not (self.table.admitted or self.table.queue.size or self.table.open_sequences)
