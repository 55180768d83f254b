// Turns the server's cumulative counts into rates, means and shares over the last few seconds.

import { Costs } from "./costs.js";
import { ended, endedMidway, growth, quickest, ratio, sum, timesBetween } from "./counts.js";

const WINDOW_SECONDS = 5;
const LONGEST_WINDOW_SECONDS = 60;
export const ENOUGH_REQUESTS = 10;

export const edgeKey = (source, receiver) => JSON.stringify([source, receiver]);

export class History {
  #samples = [];
  #costs;
  #movedAt;
  #highestRate;

  /** Takes a reply of GET /graphs/{name}, and gives the metrics. */
  add(now) {
    const last = this.#samples.at(-1);
    if (!last || now.clock < last.clock || ended(now) < ended(last)) this.#startAnew();
    // A node's seconds grow with each result and item. Its calls also grow as coroutines pile up.
    for (const [name, node] of Object.entries(now.stats.nodes)) {
      if (node.seconds !== this.#samples.at(-1)?.stats.nodes[name]?.seconds) this.#movedAt.set(name, now.clock);
    }
    this.#samples.push(now);

    const metrics = metricsBetween(this.#windowStart(now), now);
    for (const node of metrics.nodes.values()) node.stillSeconds = now.clock - this.#movedAt.get(node.name);
    if (metrics.ended >= ENOUGH_REQUESTS) this.#highestRate = Math.max(this.#highestRate, metrics.requests?.rate ?? 0);
    return { ...metrics, costs: this.#costs.add(now), highestRate: this.#highestRate };
  }

  /** At first, and when another server has taken the place of the last one. */
  #startAnew() {
    this.#samples = [];
    this.#costs = new Costs();
    this.#movedAt = new Map();
    this.#highestRate = 0;
  }

  #windowStart(now) {
    const samples = this.#samples;
    const indexAtAge = (seconds) =>
      Math.max(
        0,
        samples.findLastIndex((each) => now.clock - each.clock >= seconds),
      );
    samples.splice(0, indexAtAge(LONGEST_WINDOW_SECONDS));

    // Work is counted when it ends, so slow requests need a longer window, as far back as the load goes.
    const isTooFew = (since) =>
      now.stats.inflight && since.stats.inflight && ended(now) - ended(since) < ENOUGH_REQUESTS;
    let start = indexAtAge(WINDOW_SECONDS);
    while (start > 0 && isTooFew(samples[start])) start -= 1;
    return samples[start];
  }
}

function metricsBetween(before, now) {
  const seconds = now.clock - before.clock;
  const { inflight, queued, ready, lost, waiting, version } = now.stats;
  const once = calledOnce(now.diagram);
  return {
    seconds,
    inflight,
    queued,
    ready,
    lost,
    waiting,
    version,
    stopping: now.stopping,
    ended: ended(now) - ended(before),
    requests: before.requests && now.requests && requestMetrics(before.requests, now.requests, seconds),
    nodes: eachOf(before.stats.nodes, now.stats.nodes, (node, grown, name) => ({
      actor: node.actor,
      queued: node.queued,
      seconds: grown.seconds,
      waitSeconds: grown.wait_seconds,
      isCalledOnce: once.has(name),
      rate: ratio(grown.calls, seconds),
      errorRate: ratio(grown.errors, seconds),
      // The calls of a batch share its seconds, though each lasts for all of them. A call that still runs has none.
      latency: ratio(grown.seconds, grown.batches || grown.calls) || null,
      latencyEver: ratio(node.seconds, node.batches || node.calls),
      wait: ratio(grown.wait_seconds, grown.calls),
      batchSize: ratio(grown.calls, grown.batches),
    })),
    actors: eachOf(before.stats.actors, now.stats.actors, (actor, grown) => {
      const replicasUp = actor.alive ? actor.pids.filter((pid) => pid !== null).length : 0;
      // The server's average includes the replicas that are down.
      const busy = ratio(grown.busy_seconds * actor.pids.length, seconds * replicasUp);
      return {
        state: stateOf(actor),
        pids: actor.pids,
        replicasUp,
        restarts: actor.restarts,
        // Reports arrive a little after the work, so the quotient can pass 1.
        busy: busy && Math.min(1, busy),
      };
    }),
    edges: edgeMetrics(edgesByEnds(before), edgesByEnds(now), seconds),
  };
}

function stateOf({ alive, lost, pid, pids }) {
  if (alive) return "up";
  if (pids.length === 0) return "asleep";
  return lost ? "lost" : pid === null ? "starting" : "restarting";
}

function requestMetrics(before, now, seconds) {
  const { ok, ...failures } = growth(before.outcomes, now.outcomes);
  return {
    rate: ratio(ok, seconds),
    failureRate: ratio(sum(Object.values(failures)), seconds),
    midwayRate: ratio(endedMidway(failures), seconds),
    failures: Object.keys(failures)
      .filter((outcome) => failures[outcome] > 0)
      .sort((a, b) => failures[b] - failures[a]),
    latency: timesBetween(before.latency, now.latency),
    firstItem: timesBetween(before.first_item, now.first_item),
    quickestEver: quickest(now.latency),
    latencyEver: ratio(now.latency.seconds, now.outcomes.ok),
  };
}

/** The nodes for which a call is a request's whole work: they have no streams, and are in no flow. */
function calledOnce({ nodes, arrows }) {
  const streaming = arrows.filter((arrow) => arrow.kind === "stream").flatMap((arrow) => [arrow.source, arrow.target]);
  return new Set(nodes.map((node) => node.name).filter((name) => !streaming.includes(name)));
}

function eachOf(before, now, describe) {
  return new Map(
    Object.entries(now).map(([name, each]) => [name, { name, ...describe(each, growth(before[name], each), name) }]),
  );
}

/** Two edges with different transports may join the same ends. */
function edgesByEnds(sample) {
  const found = new Map();
  for (const { source, receiver, transport, bytes } of sample.stats.edges) {
    const key = edgeKey(source, receiver);
    const { transports = [], bytes: others = 0 } = found.get(key) ?? {};
    found.set(key, { transports: [...new Set([...transports, transport])], bytes: others + bytes });
  }
  return found;
}

function edgeMetrics(before, now, seconds) {
  const byteRate = (key) => ratio(growth(before.get(key), now.get(key)).bytes, seconds);
  return new Map([...now].map(([key, { transports }]) => [key, { transports, byteRate: byteRate(key) }]));
}
