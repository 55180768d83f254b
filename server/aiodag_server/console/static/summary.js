// Shows the totals and the verdict, and the tables of slow requests and of actors.

import { byId, element, setRows, setText } from "./dom.js";
import { amount, duration, percent, rate } from "./format.js";
import { capacityOf } from "./verdict.js";

export function showSummary(figures, verdict, streams) {
  const capacity = capacityOf(figures, verdict);
  const timed = ({ median, p99 }) => [duration(median), `median · p99 ${duration(p99)}`];
  showTotal("rate", rate(figures.rate), "requests answered");
  showTotal("capacity", capacity.value, capacity.basis);
  showTotal("latency", ...timed(figures.latency));
  showTotal("first item", ...timed(figures.firstItem)).hidden = !streams;
  showTotal("running", amount(figures.inflight), `${amount(figures.queued)} queued`);
  const failures = figures.failures.join(", ").replaceAll("_", " ");
  showTotal("errors", rate(figures.failureRate), failures || "none").classList.toggle("bad", failures !== "");

  byId("verdict").dataset.kind = verdict.kind;
  setText(byId("verdict-title"), verdict.title);
  setText(byId("verdict-detail"), verdict.detail);
  byId("locate").hidden = !verdict.node;

  showTable("waiting", waitingRows(figures.waiting));
  showTable("actors", [...figures.actors.values()].map(actorRow));
}

function showTotal(name, value, note) {
  const totals = byId("totals");
  const total =
    totals.querySelector(`[data-total="${name}"]`) ??
    totals.appendChild(
      element(
        "div",
        { "data-total": name },
        element("dt", {}, name),
        element("dd", { class: "value" }),
        element("dd", { class: "muted" }),
      ),
    );
  setText(total.children[1], value);
  setText(total.children[2], note);
  total.title = note;
  return total;
}

function showTable(id, rows) {
  byId(id).hidden = rows.length === 0;
  setRows(byId(id).querySelector("tbody"), rows);
}

/** One row for each place and cause, the oldest first. */
function waitingRows(waiting) {
  const groups = new Map();
  for (const each of [...waiting].sort((a, b) => b.seconds - a.seconds)) {
    const key = JSON.stringify([each.node, each.waits_for]);
    if (!groups.has(key)) groups.set(key, { oldest: each, requests: new Set() });
    groups.get(key).requests.add(each.request);
  }
  return [...groups.values()].map(({ oldest, requests }) => [
    amount(requests.size),
    duration(oldest.seconds),
    oldest.node ?? "the entrance",
    oldest.waits_for,
  ]);
}

function actorRow({ name, busy, replicasUp, pids, restarts }) {
  return [
    name,
    percent(busy),
    `${replicasUp} of ${pids.length}`,
    `${restarts}`,
    pids.map((pid) => pid ?? "down").join(", "),
  ];
}
