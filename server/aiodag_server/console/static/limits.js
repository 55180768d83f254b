// Finds what could limit a graph: the actor that computes most, and the place in which requests wait longest.

import { highest, sum } from "./counts.js";
import { ENOUGH_REQUESTS } from "./metrics.js";

export const CLEARLY_BUSY = 0.7;
/** A call's seconds are counted at its end, so those of a `def` can exceed its actor's busy time a little. */
export const AWAITING_FACTOR = 1.5;
/** A request that takes this many times as long as the quickest one did has waited in a queue. */
const QUEUEING_FACTOR = 3;

export const busiestActor = ({ actors }) => highest(actors.values(), (actor) => actor.busy);

/** A call's seconds are known only once it ends, so one that is still running counts by its request's age. */
export function heaviestNode({ nodes, waiting }, actor = null) {
  const own = [...nodes.values()].filter((node) => actor === null || node.actor === actor.name);
  const age = (node) => Math.max(0, ...waiting.filter((each) => each.node === node.name).map((each) => each.seconds));
  const weight = own.some((node) => node.seconds > 0) ? (node) => node.seconds : age;
  const found = highest(own, weight);
  return found && weight(found) > 0 ? found : null;
}

/**
 * Where requests spend the most time that no busy share shows: in a `node` that awaits, or outside the actors if that
 * is null. `open` is how many are there on average, for each replica. `isLimit` says that they queue there.
 */
export function longestWait(metrics) {
  const places = [...awaitingNodes(metrics), ...outsideActors(metrics)];
  const place = highest(places, (each) => each.open);
  if (!place) return null;
  // An actor runs one batch of a method at a time.
  const isLimit = place.node?.batchSize ? place.open >= CLEARLY_BUSY : isQueueing(place, metrics);
  return { ...place, isLimit };
}

function awaitingNodes({ nodes, actors, seconds }) {
  return [...nodes.values()].flatMap((node) => {
    const actor = actors.get(node.actor);
    const open = node.seconds / seconds / actor.replicasUp;
    return open > AWAITING_FACTOR * actor.busy ? [{ node, seconds: node.seconds, open }] : [];
  });
}

function outsideActors({ requests, nodes, seconds, ended, queued }) {
  if (!requests || ended < ENOUGH_REQUESTS || queued) return [];
  const inside = sum([...nodes.values()].map((node) => node.seconds + node.waitSeconds));
  const outside = requests.latency.seconds - inside;
  return outside > 2 * inside ? [{ node: null, seconds: outside, open: outside / seconds }] : [];
}

/** Work that merely varies still has its quick requests. Behind a queue, there are none. */
function isQueueing({ seconds, open }, { requests, ended }) {
  if (!requests || ended < ENOUGH_REQUESTS || open < 2) return false;
  return Math.min(seconds / ended, requests.latency.quickest) > QUEUEING_FACTOR * requests.quickestEver;
}
