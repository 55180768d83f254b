// Says in a sentence what state a graph is in, and what holds it back.

import { highest, isNotable } from "./counts.js";
import { amount, counted, duration, percent } from "./format.js";
import { busiestActor, CLEARLY_BUSY, heaviestNode, longestWait } from "./limits.js";

const STUCK_SECONDS = 10;
/** A node whose calls are slow anyway is stuck after this many times their mean. */
const STUCK_FACTOR = 3;
/** Fewer requests than this, one after another, are somebody trying the graph out. */
const LEAST_LOAD = 3;

/** `node` is the one to mark, and `mark` the word for it. `losses` is a sentence on requests that got no answer. */
export function verdictOn(metrics) {
  return { ...(outage(metrics) ?? stuck(metrics) ?? limit(metrics)), losses: losses(metrics) };
}

const isLoaded = ({ inflight, queued, ended }) => inflight + queued > 1 || ended >= LEAST_LOAD;

function outage({ stopping, lost, ready, actors, inflight, queued }) {
  if (stopping) {
    const detail = `The server refuses new requests, and has ${counted(inflight + queued, "request")} left to finish.`;
    return { kind: "stopping", title: "Stopping.", detail };
  }
  const named = (state) => [...actors.values()].flatMap((actor) => (actor.state === state ? [actor.name] : []));
  if (lost || named("lost").length) {
    const cause = lost ?? `${named("lost").join(", ")} will not be restarted`;
    return { kind: "lost", title: "Lost.", detail: `It will not recover until the server is restarted: ${cause}.` };
  }
  if (ready) return null;
  const restarting = named("restarting").join(", ");
  if (restarting) return { kind: "down", title: "Restarting.", detail: `It is not ready until ${restarting} is back.` };
  return { kind: "down", title: "Starting.", detail: "It is not ready yet." };
}

/** A request moves as long as any node that it is at does: the others may be waiting for that one's stream. */
function stuck({ waiting, nodes }) {
  function isStill({ node: name, seconds }) {
    const node = nodes.get(name);
    return node && Math.min(seconds, node.stillSeconds) >= Math.max(STUCK_SECONDS, STUCK_FACTOR * node.latencyEver);
  }
  // Each graph of a flow numbers its own requests, and the age tells those apart.
  const keyOf = (each) => `${each.request} ${each.seconds}`;
  const moving = new Set(waiting.filter((each) => !isStill(each)).map(keyOf));
  const held = waiting.filter((each) => !moving.has(keyOf(each)));
  const oldest = highest(held, (each) => each.seconds);
  if (!oldest) return null;
  const detail = `The oldest request is ${duration(oldest.seconds)} old, and waits for ${oldest.waits_for}.`;
  return { kind: "stuck", node: oldest.node, mark: "stuck", title: `Requests are held at ${oldest.node}.`, detail };
}

function limit(metrics) {
  if (metrics.seconds === 0) return { kind: "idle", title: "Measuring…", detail: "" };
  const busiest = busiestActor(metrics);
  const isBusy = busiest?.busy >= CLEARLY_BUSY;
  const node = isBusy ? heaviestNode(metrics, busiest) : null;
  const isRefusing = metrics.requests?.failures.includes("overloaded");

  if (isBusy && !node && (isLoaded(metrics) || !metrics.ended)) {
    const title = `${busiest.name} is busy with other work.`;
    return { kind: "shared", title, detail: "Requests to this graph share it." };
  }
  if (!isLoaded(metrics) && !isRefusing) {
    const isIdle = !metrics.ended && !metrics.requests?.failureRate;
    const title = metrics.inflight ? "One request is running." : isIdle ? "Idle." : "Nearly idle.";
    return { kind: "idle", title, detail: "Put it under load to find its bottleneck." };
  }
  if (node) {
    const title = `The bottleneck is ${node.name}.`;
    return { kind: "actor", node: node.name, mark: "bottleneck", title, detail: busyWords(metrics) };
  }
  const wait = longestWait(metrics);
  if (wait?.isLimit) return queueing(wait, metrics);
  if (metrics.queued) return entrance(metrics);
  if (isRefusing) {
    const detail = "No actor is fully busy. See --max-inflight, --max-queued and --max-queued-bytes.";
    return { kind: "refusing", title: "Requests are refused as overloaded.", detail };
  }
  if (wait?.open >= CLEARLY_BUSY) return awaiting(wait);
  return { kind: "easy", title: "No actor is the limit at this load.", detail: busyWords(metrics) };
}

function busyWords({ actors }) {
  const [busiest, next] = [...actors.values()].sort((a, b) => b.busy - a.busy);
  const nextWords = next ? `, and ${next.name} comes next with ${percent(next.busy)}` : "";
  return busiest ? `${busiest.name} is busy ${percent(busiest.busy)} of the time${nextWords}.` : "";
}

const OUTSIDE = "a flow's body, the server's process or the clients' reading";

function queueing({ node, seconds, open }, { requests, ended }) {
  const found = { kind: "queueing", node: node?.name, mark: "bottleneck" };
  if (node?.batchSize) {
    const detail = `It runs one batch at a time, and awaits one ${percent(Math.min(1, open))} of the time.`;
    return { ...found, title: `The bottleneck is ${node.name}.`, detail };
  }
  const cause = node ? "they seem to queue for what it awaits, such as a thread or a lock" : `look at ${OUTSIDE}`;
  return {
    ...found,
    title: `The bottleneck is ${node?.name ?? "outside the actors"}.`,
    detail:
      `Requests spend ${duration(seconds / ended)} there, though a whole one has taken under ` +
      `${duration(requests.quickestEver)}: ${cause}.`,
  };
}

function awaiting({ node, open }) {
  return {
    kind: "awaiting",
    node: node?.name,
    mark: "slowest",
    title: `Requests spend longest ${node ? `in ${node.name}` : "outside the actors"}.`,
    detail:
      `On average, ${amount(open)} are there at once. ` +
      `If more load does not raise the rate, the limit is ${node ? "what it awaits" : OUTSIDE}.`,
  };
}

function entrance(metrics) {
  const node = heaviestNode(metrics);
  const detail =
    `${amount(metrics.queued)} queued behind ${counted(metrics.inflight, "request")}, though no actor is fully busy.` +
    (node ? ` ${node.name} takes longest.` : "");
  return { kind: "entrance", node: node?.name, mark: "slowest", title: "The limit is max_inflight.", detail };
}

function losses({ requests, seconds }) {
  if (!requests || !isNotable(requests.failureRate, requests.rate)) return "";
  const { rate, failureRate, failures } = requests;
  if (Math.round(failureRate * seconds) < LEAST_LOAD) return "";
  const cause = failures[0] === "disconnected" ? "clients gave up" : failures[0].replaceAll("_", " ");
  const share = percent(failureRate / (failureRate + rate));
  return `${share} of requests get no answer (${failures.length > 1 ? "mostly: " : ""}${cause}).`;
}
