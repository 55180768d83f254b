// Shows a reply as it arrives. Only the end of a long stream is kept, so that an endless one cannot fill the memory.

import { byId, element } from "./dom.js";
import { counted, duration } from "./format.js";

const MOST_ITEMS = 2000;
const MOST_CHARACTERS = 200_000;
const DRAW_EVERY_MS = 40;

export class Reply {
  #streams;
  #startedAt = performance.now();
  #firstItemSeconds = null;
  #count = 0;
  #undrawn = [];
  #timer;

  constructor(streams) {
    this.#streams = streams;
    clearReply();
    this.#keepDrawing();
  }

  add(json) {
    this.#firstItemSeconds ??= this.#seconds();
    this.#count += 1;
    if (this.#undrawn.push(json) > 2 * MOST_ITEMS) this.#undrawn.splice(0, MOST_ITEMS);
  }

  end(outcome) {
    clearTimeout(this.#timer);
    this.#draw(outcome);
  }

  /** It rests for longer than it draws, so that Stop still answers during a flood. */
  #keepDrawing() {
    const began = performance.now();
    this.#draw("Running");
    this.#timer = setTimeout(() => this.#keepDrawing(), DRAW_EVERY_MS + 4 * (performance.now() - began));
  }

  #seconds() {
    return (performance.now() - this.#startedAt) / 1000;
  }

  #draw(state) {
    const output = byId("output");
    if (this.#undrawn.length) append(output, latest(this.#undrawn.splice(0)), this.#streams ? 0 : 2);
    const shown = output.childElementCount;
    const notes = [
      state,
      duration(this.#seconds()),
      this.#streams && counted(this.#count, "item"),
      this.#streams && this.#count && `first after ${duration(this.#firstItemSeconds)}`,
      shown < this.#count && `the last ${shown} shown`,
    ];
    byId("progress").textContent = notes.filter(Boolean).join(" · ");
  }
}

export function clearReply() {
  for (const id of ["output", "progress"]) byId(id).replaceChildren();
  byId("problem").hidden = true;
}

export function showProblem(message) {
  byId("problem").textContent = message;
  byId("problem").hidden = false;
}

/** Those that would be dropped at once are not worth an element. */
function latest(items) {
  let [start, characters] = [items.length, 0];
  while (start > 0 && characters <= MOST_CHARACTERS) characters += items[--start].length;
  return items.slice(start);
}

function append(output, items, indent) {
  const isAtEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 24;
  output.append(...items.map((json) => itemElement(json, indent)));
  let characters = output.textContent.length;
  while (output.childNodes.length > 1 && (output.childNodes.length > MOST_ITEMS || characters > MOST_CHARACTERS)) {
    characters -= output.firstChild.textContent.length;
    output.firstChild.remove();
  }
  if (isAtEnd && indent === 0) output.scrollTop = output.scrollHeight;
}

/** Strings run on, as a model's tokens should. Anything else takes a line. */
function itemElement(json, indent) {
  const isText = json.startsWith('"');
  let text = isText ? JSON.parse(json) : json;
  if (!isText && indent && json.length <= MOST_CHARACTERS)
    text = JSON.stringify(JSON.parse(json, keepDigits), null, indent);
  const excess = text.length - MOST_CHARACTERS;
  if (excess > 0) text = `${text.slice(0, MOST_CHARACTERS)}… (${counted(excess, "more character")})`;
  return element("span", { class: isText ? "text" : "json" }, text);
}

/** Where the browser can, numbers stay as the server wrote them. */
function keepDigits(_, value, context) {
  return typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
}
