// Draws a diagram once, and then keeps the metrics on its nodes and arrows current.

import { element, setText, shape } from "./dom.js";
import { edgeKey } from "./metrics.js";
import { amount, bytes, duration, percent, rate } from "./format.js";
import { layOut } from "./layout.js";

const MARGINS = 32;
/** A wide graph shrinks to fit while it stays legible, and then scrolls. */
const SMALLEST_ZOOM = 0.7;
const HEAD_LENGTH = 7;
/** Arrows that end on one node keep this share of their distance from its middle, so that their heads stay apart. */
const SPREAD = 0.3;
const NODE_METRICS = {
  rate: "Calls a second",
  latency: "How long a call runs, on average",
  queue: "Calls that are ready, and wait for the actor",
  busy: "The share of the time in which the actor computes, for any node or graph",
};

export class Drawing {
  #updates = [];

  constructor(container, diagram) {
    const drawn = this.#diagram(diagram);
    container.replaceChildren(drawn);
    const fit = (container.clientWidth - MARGINS) / drawn.scrollWidth;
    if (fit < 0.99) drawn.style.zoom = Math.max(SMALLEST_ZOOM, fit);
    container.scrollTo((container.scrollWidth - container.clientWidth) / 2, 0);
  }

  show(metrics, verdict) {
    for (const update of this.#updates) update(metrics, verdict);
  }

  #diagram(diagram) {
    const [first] = diagram.nodes;
    const graphs = Object.entries(diagram.graphs).map(([name, inner]) =>
      element("section", { class: "inner" }, element("h3", {}, name), this.#diagram(inner)),
    );
    if (first.kind !== "flow" && graphs.length === 0) return this.#graph(diagram);
    // The graphs that a graph's actors hold are drawn below it, as those of a flow are.
    const heading =
      first.kind === "flow"
        ? element("div", { class: "terminal", title: first.label }, `flow ${first.label}`)
        : this.#graph(diagram);
    return element("div", { class: "flow" }, heading, element("div", { class: "inners" }, ...graphs));
  }

  #graph({ nodes, arrows }) {
    const { boxes, ways, width, height } = layOut(nodes, arrows);
    const actorOf = new Map(nodes.map((node) => [node.name, node.actor]));
    const lines = shape("svg", { width, height });
    const labels = arrows.map((arrow, at) =>
      this.#arrow(lines, arrow, ways[at], actorOf.get(arrow.target) ?? "caller"),
    );
    lines.append(...labels); // Last, so that no line runs over one.
    const canvas = element("div", { class: "canvas" }, lines);
    for (const node of nodes) {
      const box = boxes.get(node.name);
      const drawn =
        node.kind === "call" ? this.#call(node) : element("div", { class: "terminal", title: node.label }, node.label);
      const place = { left: box.x - box.width / 2, top: box.top, width: box.width, height: box.height };
      for (const [property, pixels] of Object.entries(place)) drawn.style[property] = `${pixels}px`;
      canvas.append(drawn);
    }
    return canvas;
  }

  #arrow(lines, arrow, way, receiver) {
    const { line, head, middle } = arrowShapes(way);
    lines.append(
      shape(
        "g",
        { class: `arrow ${arrow.kind}` },
        shape("path", { d: line }),
        shape("path", { class: "head", d: head }),
      ),
    );
    const label = shape("text", middle);
    this.#updates.push((metrics) => {
      const edge = arrow.kind === "after" ? null : metrics.edges.get(edgeKey(arrow.source, receiver));
      const transport = edge?.transports.join(", ") ?? arrow.transport ?? "after";
      setText(label, edge?.byteRate ? `${transport} · ${bytes(edge.byteRate)}/s` : transport);
    });
    return label;
  }

  #call({ name, label, actor: actorName }) {
    const badge = element("span", { class: "badge" });
    const notes = element("p", { class: "muted" });
    const bar = element("div", { class: "bar" });
    const values = {};
    const cells = Object.entries(NODE_METRICS).map(([metric, title]) =>
      element("div", { title }, element("dt", {}, metric), (values[metric] = element("dd", { "data-metric": metric }))),
    );
    const heading = element("div", { class: "heading" }, element("strong", { title: label }, label), badge);
    const card = element(
      "article",
      { class: "node", "data-node": name },
      heading,
      notes,
      element("dl", {}, ...cells),
      bar,
    );

    this.#updates.push((metrics, verdict) => {
      const [node, actor] = [metrics.nodes.get(name), metrics.actors.get(actorName)];
      const state = actor?.state ?? "starting";
      const isMarked = verdict.node === name;
      card.classList.toggle("down", state === "restarting" || state === "lost");
      card.classList.toggle("marked", isMarked);
      setText(badge, state !== "up" ? (metrics.stopping ? "stopped" : state) : isMarked ? verdict.mark : "");
      setText(values.rate, rate(node?.rate ?? null));
      setText(values.latency, duration(node?.latency ?? null));
      setText(values.queue, amount(node?.queued ?? null));
      setText(values.busy, percent(actor?.busy ?? null));
      setText(notes, (notes.title = notesOn(node, actor).join(" · ")));
      bar.style.width = `${100 * (actor?.busy ?? 0)}%`;
    });
    return card;
  }
}

function notesOn(node, actor) {
  if (!node || !actor) return [];
  const replicas = actor.pids.length;
  return [
    node.errorRate && `errors ${rate(node.errorRate)}`,
    `on ${actor.name}${replicas > 1 ? ` ×${replicas}` : ""}`,
    actor.state === "up" && actor.replicasUp < replicas && `${replicas - actor.replicasUp} down`,
    node.batchSize && `batch ${amount(node.batchSize)}`,
    node.wait >= 0.001 && `waits ${duration(node.wait)}`,
  ].filter(Boolean);
}

/** A way is the source's box, the lanes, and the target's box. */
function arrowShapes(way) {
  const facing = (box, other) =>
    box.x + Math.max(-box.width * SPREAD, Math.min(box.width * SPREAD, (other.x - box.x) * SPREAD));
  const target = way.at(-1);
  let [x, y] = [facing(way[0], way[1]), way[0].top + way[0].height];
  let line = `M ${x} ${y}`;
  let middle;
  for (const box of way.slice(1)) {
    const [toX, toY] = box === target ? [facing(box, way.at(-2)), box.top - HEAD_LENGTH] : [box.x, box.top];
    middle = { x: (x + toX) / 2, y: (y + toY) / 2 };
    line += ` C ${x} ${middle.y} ${toX} ${middle.y} ${toX} ${toY}`;
    [x, y] = [toX, box === target ? toY : toY + box.height];
    line += ` V ${y}`;
  }
  return { line, middle, head: `M ${x - 4.5} ${y} h 9 l -4.5 ${HEAD_LENGTH} z` };
}
