// Chooses the graph, asks for the key when the server wants one, and polls.

import * as api from "./api.js";
import { byId, element, setText } from "./dom.js";
import { Drawing } from "./drawing.js";
import { History } from "./metrics.js";
import { Sender } from "./sender.js";
import { showSummary } from "./summary.js";
import { verdictOn } from "./verdict.js";

const POLL_MS = 1000;

const sender = new Sender(askForKey);
/** Null until they are known, and again after a failure, because the server may come back with other graphs. */
let names = null;
let shown = null;
let pollNow = () => {};

const linkTo = (name) => `#${encodeURIComponent(name)}`;
const chosenName = () => names.find((name) => linkTo(name) === location.hash) ?? names[0];

async function fetchChosen() {
  if (names === null) {
    names = await api.graphNames();
    byId("graphs").replaceChildren(...names.map((name) => element("a", { href: linkTo(name) }, name)));
  }
  return api.describe(chosenName());
}

async function show(graph) {
  const identity = JSON.stringify([graph.name, graph.diagram, graph.input_schema, graph.streams]);
  if (shown?.identity !== identity) {
    await sender.open(graph);
    byId("view").hidden = false;
    shown = { identity, history: new History(), drawing: new Drawing(byId("drawing"), graph.diagram) };
    document.title = `${graph.name} · aiodag`;
  }
  for (const link of byId("graphs").children) link.ariaCurrent = link.textContent === graph.name ? "page" : null;
  shown.isStopping = graph.stopping;
  const metrics = shown.history.add(graph);
  const verdict = verdictOn(metrics);
  showSummary(metrics, verdict, graph.streams);
  shown.drawing.show(metrics, verdict);
}

function showOutage(message) {
  setText(byId("offline"), message);
  byId("offline").hidden = message === "";
  byId("view").classList.toggle("stale", message !== "");
}

function askForKey() {
  showOutage("");
  setText(byId("key-note"), api.hasKey() ? "The server refused that key." : "It is kept in this tab only.");
  byId("unlock").hidden = false;
  byId("key").focus();
}

async function poll() {
  const graph = await fetchChosen().catch(onFailedFetch);
  if (!graph) return;
  try {
    await show(graph);
    showOutage("");
  } catch (error) {
    showOutage(`The server answers, but the console cannot show ${graph.name} (${error.message}).`);
    reportError(error);
  }
}

function onFailedFetch(error) {
  names = null;
  if (shown) shown.history = new History();
  if (error.status === 401) askForKey();
  else if (shown?.isStopping) showOutage("The server has stopped. Trying again…");
  else if (error instanceof api.Problem) showOutage(`The server answers ${error.message}. Trying again…`);
  else showOutage(`The server does not answer (${error.message}). Trying again…`);
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  api.setKey(byId("key").value);
  byId("unlock").reset();
  byId("unlock").hidden = true;
  pollNow();
});
byId("locate").addEventListener("click", () => {
  document.querySelector(".node.marked")?.scrollIntoView({ block: "center", inline: "center" });
});
addEventListener("hashchange", () => pollNow());

for (;;) {
  const due = new Promise((resolve) => {
    pollNow = resolve;
    setTimeout(resolve, POLL_MS);
  });
  if (byId("unlock").hidden) await poll();
  await due;
}
