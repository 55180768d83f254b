// Answers two questions from the figures: what holds the graph back, and how much it can take.

import { STUCK_SECONDS } from "./figures.js";
import { amount, counted, duration, percent, rate } from "./format.js";

const CLEARLY_BUSY = 0.7;
/** Below this share, a few seconds hold too little work to scale up from. */
const MEASURABLY_BUSY = 0.1;
/** Actors that take less than this for a request are seldom what runs out first. */
const LEAST_SECONDS_EACH = 0.001;

function highest(items, score) {
  return [...items].reduce((best, each) => (best === null || score(each) > score(best) ? each : best), null);
}

/** A call's seconds are known only once it ends, so one that is still running counts by its request's age. */
function heaviest(nodes, waiting) {
  const age = (node) => Math.max(0, ...waiting.filter((each) => each.node === node.name).map((each) => each.seconds));
  const weight = nodes.some((node) => node.seconds > 0) ? (node) => node.seconds : age;
  const found = highest(nodes, weight);
  return found && weight(found) > 0 ? found : null;
}

/** `node` is the one to mark, and `mark` the word for it. */
export function verdictOn(figures) {
  const { actors, waiting, queued, inflight } = figures;
  const nodes = [...figures.nodes.values()];
  const [busiest, next] = [...actors.values()].sort((a, b) => b.busy - a.busy);
  const nextWords = next ? `, and ${next.name} comes next with ${percent(next.busy)}` : "";
  const busyWords = busiest ? `${busiest.name} is busy ${percent(busiest.busy)} of the time${nextWords}.` : "";

  if (!figures.ready) {
    const down = [...actors.values()].filter((actor) => !actor.alive).map((actor) => actor.name);
    return {
      kind: "down",
      title: "Not ready.",
      detail: down.length ? `Down: ${down.join(", ")}.` : "It is starting or stopping.",
    };
  }
  if (figures.seconds === 0) return { kind: "idle", title: "Measuring…", detail: "" };

  const held = waiting.filter((each) => figures.stillNodes.includes(each.node));
  const oldest = highest(held, (each) => each.seconds);
  if (oldest) {
    const detail = `The oldest request is ${duration(oldest.seconds)} old, and waits for ${oldest.waits_for}.`;
    return {
      kind: "stuck",
      node: oldest.node,
      mark: oldest.seconds >= STUCK_SECONDS ? "stuck" : "waiting",
      title: `Requests are held at ${oldest.node}.`,
      detail,
    };
  }

  if (busiest?.busy >= CLEARLY_BUSY) {
    const node = heaviest(
      nodes.filter((each) => each.actor === busiest.name),
      waiting,
    );
    if (!node)
      return {
        kind: "shared",
        title: `${busiest.name} is busy with other work.`,
        detail: "Requests to this graph share it.",
      };
    return {
      kind: "actor",
      node: node.name,
      mark: "bottleneck",
      title: `The bottleneck is ${node.name}.`,
      detail: busyWords,
    };
  }

  if (queued > 0 || figures.failures.includes("overloaded")) {
    const node = heaviest(nodes, waiting);
    const entrance =
      queued > 0 ? `${amount(queued)} queued behind ${counted(inflight, "request")}` : "Requests are refused";
    const detail = `${entrance}, though no actor is fully busy.${node ? ` ${node.name} takes longest.` : ""}`;
    return { kind: "entrance", node: node?.name, mark: "slowest", title: "The limit is max_inflight.", detail };
  }

  if (!figures.rate && !figures.failureRate && !inflight) {
    return { kind: "idle", title: "Idle.", detail: "Put it under load to find its bottleneck." };
  }
  return { kind: "easy", title: "No actor is the limit at this load.", detail: busyWords };
}

/** The requests a second at which the busiest actor would never rest, and what that is worked out from. */
export function capacityOf({ rate: current, actors, answeredEver }, verdict) {
  if (verdict.kind === "entrance" && current) return { value: `≈ ${rate(current)}`, basis: "at this max_inflight" };
  const busiest = highest(actors.values(), (actor) => actor.busy);
  if (current && busiest?.busy >= MEASURABLY_BUSY) {
    return { value: `≈ ${rate(current / busiest.busy)}`, basis: `with ${busiest.name} at 100%` };
  }
  const secondsEach = Math.max(0, ...[...actors.values()].map((actor) => actor.busySecondsEver)) / answeredEver;
  if (answeredEver && secondsEach >= LEAST_SECONDS_EACH) {
    return { value: `≈ ${rate(1 / secondsEach)}`, basis: `rough, from ${counted(answeredEver, "request")}` };
  }
  if (current) return { value: `≥ ${rate(current)}`, basis: "more load would tell" };
  return { value: rate(null), basis: "needs some load" };
}
