// Turns the server's cumulative counts into rates, means and shares over the last few seconds.

const WINDOW_SECONDS = 5;
const LONGEST_WINDOW_SECONDS = 60;
const ENOUGH_REQUESTS = 10;
export const STUCK_SECONDS = 10;

export const edgeKey = (source, receiver) => JSON.stringify([source, receiver]);

const ratio = (part, whole) => (whole > 0 ? part / whole : null);
const sum = (values) => values.reduce((total, each) => total + each, 0);

/** How much each number of `now` has grown. An actor's counts may start anew when it is restarted. */
function growth(before, now) {
  const numbers = Object.entries(now).filter(([, value]) => typeof value === "number");
  return Object.fromEntries(numbers.map(([name, value]) => [name, Math.max(0, value - (before?.[name] ?? value))]));
}

const answered = (sample) => sample.requests.outcomes.ok;

export class History {
  #samples = [];

  /** Takes a reply of GET /graphs/{name}, and gives the figures. */
  add(now) {
    const last = this.#samples.at(-1);
    const isAnotherServer = last && (now.clock < last.clock || answered(now) < answered(last));
    if (isAnotherServer) this.#samples = [];
    const samples = this.#samples;
    samples.push(now);
    const indexAtAge = (seconds) =>
      Math.max(
        0,
        samples.findLastIndex((each) => now.clock - each.clock >= seconds),
      );
    samples.splice(0, indexAtAge(LONGEST_WINDOW_SECONDS));

    // Work is counted when it ends, so slow requests need a longer window, as far back as the load goes.
    const isTooFew = (since) =>
      now.stats.inflight && since.stats.inflight && answered(now) - answered(since) < ENOUGH_REQUESTS;
    let start = indexAtAge(WINDOW_SECONDS);
    while (start > 0 && isTooFew(samples[start])) start -= 1;
    const earlier = samples[indexAtAge(STUCK_SECONDS)];
    const stillNodes = Object.keys(now.stats.nodes).filter((name) => progress(earlier, name) === progress(now, name));
    return { ...figuresBetween(samples[start], now), stillNodes };
  }
}

/** What a node has sent counts too, because a long stream is a single call. */
function progress({ stats }, name) {
  return stats.nodes[name]?.calls + sum(stats.edges.filter((edge) => edge.source === name).map((edge) => edge.bytes));
}

function figuresBetween(before, now) {
  const seconds = now.clock - before.clock;
  const { ok, disconnected, ...failures } = growth(before.requests.outcomes, now.requests.outcomes);
  const { inflight, queued, ready, waiting } = now.stats;
  return {
    seconds,
    inflight,
    queued,
    ready,
    waiting,
    rate: ratio(ok, seconds),
    answeredEver: answered(now),
    failureRate: ratio(sum(Object.values(failures)), seconds),
    failures: Object.keys(failures).filter((outcome) => failures[outcome] > 0),
    latency: quantiles(before.requests.latency, now.requests.latency),
    firstItem: quantiles(before.requests.first_item, now.requests.first_item),
    nodes: eachOf(before.stats.nodes, now.stats.nodes, (node, grown) => ({
      actor: node.actor,
      queued: node.queued,
      seconds: grown.seconds,
      rate: ratio(grown.calls, seconds),
      errorRate: ratio(grown.errors, seconds),
      // The calls of a batch share its seconds, though each lasts for all of them.
      latency: ratio(grown.seconds, grown.batches || grown.calls),
      wait: ratio(grown.wait_seconds, grown.calls),
      batchSize: ratio(grown.calls, grown.batches),
    })),
    actors: eachOf(before.stats.actors, now.stats.actors, (actor, grown) => ({
      alive: actor.alive,
      pids: actor.pids,
      replicasUp: actor.alive ? actor.pids.filter((pid) => pid !== null).length : 0,
      restarts: actor.restarts,
      // Reports arrive a little after the work, so the quotient can pass 1.
      busy: seconds > 0 ? Math.min(1, grown.busy_seconds / seconds) : null,
      busySecondsEver: actor.busy_seconds,
    })),
    edges: edgeFigures(edgesByEnds(before), edgesByEnds(now), seconds),
  };
}

function eachOf(before, now, describe) {
  return new Map(
    Object.entries(now).map(([name, each]) => [name, { name, ...describe(each, growth(before[name], each)) }]),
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

function edgeFigures(before, now, seconds) {
  const byteRate = (key) => ratio(growth(before.get(key), now.get(key)).bytes, seconds);
  return new Map([...now].map(([key, { transports }]) => [key, { transports, byteRate: byteRate(key) }]));
}

function quantiles(before, now) {
  const counts = now.counts.map((count, at) => count - before.counts[at]);
  const total = sum(counts);

  function quantile(share) {
    if (total === 0) return null;
    // Buckets are coarse, but the sum is exact.
    if (total === 1) return now.seconds - before.seconds;
    let [at, rank] = [0, share * total];
    while (rank > counts[at]) rank -= counts[at++];
    const lower = now.bounds[at - 1] ?? 0;
    return lower + (((now.bounds[at] ?? lower) - lower) * rank) / counts[at];
  }

  return { median: quantile(0.5), p99: quantile(0.99) };
}
