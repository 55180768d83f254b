// What an answered request has cost each actor, since the server's start.
//
// Stretches in which many requests ended midway are left out: their work would be charged to the few that were answered.

import { endedMidway, isNotable } from "./counts.js";

function totalsOf({ requests, stats }) {
  const totals = { ok: requests.outcomes.ok, midway: endedMidway(requests.outcomes) };
  for (const [name, actor] of Object.entries(stats.actors)) {
    totals[`busy ${name}`] = actor.busy_seconds;
    totals[`calls ${name}`] = actor.seconds / actor.pids.length;
  }
  return totals;
}

const combined = (a, b, sign) =>
  Object.fromEntries(Object.entries(a).map(([name, value]) => [name, value + sign * (b[name] ?? 0)]));

export class Costs {
  #atLatestEnd = {};
  #leftOut = {};

  /** Gives the seconds that a request spends in each actor's calls, and those of them in which it computes. */
  add(sample) {
    if (!sample.requests) return { requests: 0, actors: [] };
    const totals = totalsOf(sample);
    const stretch = combined(totals, this.#atLatestEnd, -1);
    if (stretch.ok || stretch.midway) this.#atLatestEnd = totals;
    if (isNotable(stretch.midway, stretch.ok)) this.#leftOut = combined(stretch, this.#leftOut, 1);
    const kept = combined(totals, this.#leftOut, -1);
    const actors = Object.keys(sample.stats.actors).map((name) => ({
      inCalls: kept[`calls ${name}`] / kept.ok,
      // Its busy time includes other graphs' work.
      computing: Math.min(kept[`busy ${name}`], kept[`calls ${name}`]) / kept.ok,
    }));
    return { requests: kept.ok, actors: kept.ok ? actors : [] };
  }
}
