// Shows the totals and the verdict, and the tables of requests under way and of actors.

import { capacityOf } from "./capacity.js";
import { byId, element, setRows, setText } from "./dom.js";
import { amount, duration, percent, rate } from "./format.js";

export function showSummary(metrics, verdict, streams) {
  const { requests } = metrics;
  const capacity = capacityOf(metrics, verdict);
  const timed = ({ median = null, p99 = null } = {}) => [duration(median), `median · p99 ${duration(p99)}`];
  const failures = requests?.failures.join(", ").replaceAll("_", " ");
  showTotal("rate", rate(requests?.rate ?? null), requests ? "requests answered" : "not counted: --no-metrics");
  showTotal("capacity", capacity.value, capacity.basis);
  showTotal("latency", ...timed(requests?.latency)).hidden = !requests;
  showTotal("first item", ...timed(requests?.firstItem)).hidden = !requests || !streams;
  showTotal("running", amount(metrics.inflight), `${amount(metrics.queued)} queued`);
  const errors = showTotal("errors", rate(requests?.failureRate ?? null), failures || "none");
  errors.classList.toggle("bad", Boolean(failures));
  errors.hidden = !requests;

  byId("verdict").dataset.kind = verdict.kind;
  setText(byId("verdict-title"), verdict.title);
  setText(byId("verdict-detail"), verdict.detail);
  setText(byId("verdict-losses"), verdict.losses);
  byId("locate").hidden = !verdict.node;

  showTable("waiting", waitingRows(metrics.waiting));
  setText(byId("version"), `version ${metrics.version}`);
  showTable("actors", [...metrics.actors.values()].map(actorRow));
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

function actorRow({ name, busy, state, replicasUp, pids, restarts }) {
  return [
    name,
    percent(busy),
    `${replicasUp} of ${pids.length}`,
    `${restarts}`,
    pids.map((pid) => pid ?? (state === "up" ? "down" : state)).join(", ") || "none until a request comes",
  ];
}
