// Estimates how many requests a second a graph can take, and says what the estimate rests on.

import { isNotable, sum } from "./counts.js";
import { ENOUGH_REQUESTS } from "./metrics.js";
import { amount, counted, rate } from "./format.js";
import { AWAITING_FACTOR, busiestActor, CLEARLY_BUSY, heaviestNode, longestWait } from "./limits.js";

/** Below this share, a few seconds hold too little work to scale up from. */
const MEASURABLY_BUSY = 0.1;
/** Actors that take less than this for a request are seldom what runs out first. */
const LEAST_SECONDS_EACH = 0.001;
/** A histogram's bound can be nearly twice the time, and every request has some overhead. */
const OUTSIDE_FACTOR = 4;

const about = (value, basis) => ({ value: `≈ ${rate(value)}`, basis });
const atLeast = (value, basis) => (value ? { value: `≥ ${rate(value)}`, basis } : unknown("needs some answers"));
const unknown = (basis) => ({ value: rate(null), basis });

export function capacityOf(metrics, verdict) {
  if (!metrics.ready || metrics.stopping) return unknown("it takes no requests");
  return (metrics.ended >= ENOUGH_REQUESTS && fromLoad(metrics, verdict)) || fromCosts(metrics);
}

/** Whether much of the work goes into requests that are never answered. */
const isWasteful = ({ requests }) => requests && isNotable(requests.midwayRate, requests.rate);

function fromLoad(metrics, verdict) {
  const [actor, wait] = [busiestActor(metrics), longestWait(metrics)];
  const busy = actor?.busy ?? 0;
  const openShare = Math.min(1, wait?.open ?? 0);
  if (verdict.kind === "entrance" || (busy < CLEARLY_BUSY && openShare > busy)) {
    if (!metrics.requests) return null;
    if (isWasteful(metrics)) return atLeast(metrics.highestRate, "the highest rate seen");
    const answered = metrics.requests.rate;
    if (verdict.kind === "entrance") return about(answered, "at this max_inflight");
    // It could take that many even if it served them one at a time.
    const serial = answered / openShare;
    if (!wait.isLimit) return atLeast(serial, "more load would tell");
    return about(serial, wait.node ? `as ${wait.node.name} awaits` : "held back outside the actors");
  }
  return busy >= MEASURABLY_BUSY ? fromBusyShare(metrics, actor) : null;
}

/** The rate at which `actor` would never rest. It works for more requests than are answered, if some end midway. */
function fromBusyShare(metrics, actor) {
  const { requests, costs } = metrics;
  const basis = `with ${actor.name} at 100%`;
  const least = (requests?.rate ?? 0) / actor.busy;
  if (requests && !isWasteful(metrics)) return about(least, basis);

  const most = requests ? least + requests.midwayRate / actor.busy : Infinity;
  const within = (value) => Math.min(most, Math.max(least, value));
  const node = heaviestNode(metrics, actor);
  if (node?.isCalledOnce) return about(within(node.rate / actor.busy), basis);
  if (!requests) return null;
  if (costs.requests >= ENOUGH_REQUESTS) return about(within(1 / computingSeconds(costs)), basis);
  return { value: `${amount(least)} to ${rate(most)}`, basis: "too few are answered to tell" };
}

const computingSeconds = (costs) => Math.max(0, ...costs.actors.map((actor) => actor.computing));

function fromCosts({ requests, costs, highestRate }) {
  if (!requests) return unknown("requests are not counted");
  if (!costs.requests) return unknown("needs some load");
  const computing = computingSeconds(costs);
  const inCalls = costs.actors.map((actor) => actor.inCalls);
  const isMostlyComputing =
    Math.max(...inCalls) <= AWAITING_FACTOR * computing && requests.quickestEver <= OUTSIDE_FACTOR * sum(inCalls);
  if (isMostlyComputing && computing >= LEAST_SECONDS_EACH) {
    return about(1 / computing, `rough, from ${counted(costs.requests, "request")}`);
  }
  return atLeast(Math.max(highestRate, 1 / requests.latencyEver), "more load would tell");
}
