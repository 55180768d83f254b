// Arithmetic on the cumulative counts in a sample: a reply of GET /graphs/{name}.

/** Outcomes of requests that may have had part of their work done. */
const MIDWAY = ["disconnected", "timeout", "failed", "actor_died"];
const NOTABLE_SHARE = 0.1;

export const ratio = (part, whole) => (whole > 0 ? part / whole : null);
export const sum = (values) => [...values].reduce((total, each) => total + each, 0);
export const isNotable = (part, rest) => part > NOTABLE_SHARE * (part + rest);

export function highest(items, score) {
  return [...items].reduce((best, each) => (best === null || score(each) > score(best) ? each : best), null);
}

/** How much each number of `now` has grown. An actor's counts may start anew when it is restarted. */
export function growth(before, now) {
  const numbers = Object.entries(now).filter(([, value]) => typeof value === "number");
  return Object.fromEntries(numbers.map(([name, value]) => [name, Math.max(0, value - (before?.[name] ?? value))]));
}

export const endedMidway = (outcomes) => sum(MIDWAY.map((outcome) => outcomes[outcome]));

/** The requests that have started and ended. With --no-metrics, calls stand in for them. */
export function ended({ requests, stats }) {
  if (requests) return requests.outcomes.ok + endedMidway(requests.outcomes);
  return Math.max(0, ...Object.values(stats.nodes).map((node) => node.calls));
}

/** The times that a histogram has gained. */
export function timesBetween(before, now) {
  const counts = now.counts.map((count, at) => count - before.counts[at]);
  const [total, seconds] = [sum(counts), now.seconds - before.seconds];

  function quantile(share) {
    if (total === 0) return null;
    // Buckets are coarse, but the sum is exact.
    if (total === 1) return seconds;
    let [at, rank] = [0, share * total];
    while (rank > counts[at]) rank -= counts[at++];
    const lower = now.bounds[at - 1] ?? 0;
    return lower + (((now.bounds[at] ?? lower) - lower) * rank) / counts[at];
  }

  return { median: quantile(0.5), p99: quantile(0.99), seconds, quickest: quickest({ ...now, counts }) };
}

/** The upper bound of a histogram's lowest bucket that is in use. */
export const quickest = ({ bounds, counts }) => bounds[counts.findIndex((count) => count > 0)] ?? Infinity;
