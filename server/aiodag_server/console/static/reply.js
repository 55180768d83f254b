// Shows a reply as it arrives. Only the end of a long stream is kept, so that an endless one cannot fill the memory.

import { byId, element } from "./dom.js";
import { counted, duration } from "./format.js";
import { keepMedia, Media } from "./media.js";

const MOST_ITEMS = 2000;
const MOST_CHARACTERS = 200_000;
const DRAW_EVERY_MS = 40;
/** What the OpenAI routes read from a dict that a model's graph yields, beside its `text`. */
const USAGE_KEYS = ["finish_reason", "prompt_tokens", "completion_tokens"];
const SCROLLING_EVENTS = ["wheel", "touchmove", "pointerdown", "keydown"];

/** Whether the user has said, for this graph, if its items are pieces of one text. */
let isJoinChosen = false;
byId("join").addEventListener("change", () => (isJoinChosen = true));

export class Reply {
  #streams;
  #isModel;
  #joinsAtASpace;
  #startedAt = performance.now();
  #firstItemSeconds = null;
  #count = 0;
  #usage = {};
  #undrawn = [];
  #timer;
  #media;
  /** The page follows the reply until the user takes over. */
  #following = new AbortController();

  constructor({ streams, input_schema: { properties = {} }, bare }) {
    const takes = (name) => !bare && name in properties;
    this.#streams = streams;
    this.#media = new Media(streams);
    this.#isModel = streams && (takes("messages") || takes("prompt"));
    // Any graph may call its input `prompt`. Only pieces of one text bring their own spaces.
    this.#joinsAtASpace = this.#isModel && !isJoinChosen;
    if (!isJoinChosen) byId("join").checked = this.#isModel && (takes("messages") || takes("max_tokens"));
    clearReply();
    // While capturing, or the Ctrl-Enter that sends the request would count as it bubbles up.
    const options = { capture: true, passive: true, signal: this.#following.signal };
    for (const name of SCROLLING_EVENTS) addEventListener(name, () => this.#following.abort(), options);
    this.#keepDrawing();
  }

  add(json) {
    if (this.#isModel && (json = this.#withoutUsage(json)) === null) return;
    if (this.#joinsAtASpace && /^" |^".* "$/.test(json)) [byId("join").checked, this.#joinsAtASpace] = [true, false];
    this.#firstItemSeconds ??= this.#seconds();
    this.#count += 1;
    if (this.#undrawn.push(this.#media.take(json)) > 2 * MOST_ITEMS) this.#undrawn.splice(0, MOST_ITEMS);
  }

  end(outcome, problem = "") {
    clearTimeout(this.#timer);
    this.#media.end();
    byId("problem").textContent = problem;
    byId("problem").hidden = problem === "";
    this.#draw(outcome);
    this.#following.abort();
  }

  /** The JSON to show for an item, or null if it has no text. A dict with keys of its own is shown whole. */
  #withoutUsage(json) {
    if (!json.startsWith("{")) return json === '""' ? null : json;
    const { text = null, ...rest } = JSON.parse(json);
    if (Object.keys(rest).some((key) => !USAGE_KEYS.includes(key))) return json;
    Object.assign(this.#usage, rest);
    return text === null || text === "" ? null : JSON.stringify(text);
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
    const isAtEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 24;
    if (this.#undrawn.length) append(output, latest(this.#undrawn.splice(0)), this.#streams ? 0 : 2);
    const shown = output.childElementCount;
    const { completion_tokens: tokens, finish_reason: reason } = this.#usage;
    const notes = [
      state,
      duration(this.#seconds()),
      this.#streams && (Number.isInteger(tokens) ? counted(tokens, "token") : counted(this.#count, "item")),
      this.#streams && this.#count && `first after ${duration(this.#firstItemSeconds)}`,
      reason && reason !== "stop" && `finish reason: ${reason}`,
      shown < this.#count && `the last ${shown} shown`,
    ];
    byId("progress").textContent = notes.filter(Boolean).join(" · ");
    byId("joining").hidden = !output.querySelector(".text + .text");
    if (isAtEnd && this.#streams) output.scrollTop = output.scrollHeight;
    if (!this.#following.signal.aborted) byId("reply").scrollIntoView({ block: "nearest" });
  }
}

export function forgetReplies() {
  isJoinChosen = false;
  clearReply();
}

function clearReply() {
  keepMedia(0);
  for (const id of ["output", "progress"]) byId(id).replaceChildren();
  for (const id of ["problem", "joining"]) byId(id).hidden = true;
}

/** Those that would be dropped at once are not worth an element. */
function latest(items) {
  let [start, characters] = [items.length, 0];
  while (start > 0 && characters <= MOST_CHARACTERS) characters += items[--start].length;
  return items.slice(start);
}

function append(output, items, indent) {
  output.append(...items.map((json) => itemElement(json, indent)));
  let characters = output.textContent.length;
  while (output.childNodes.length > 1 && (output.childNodes.length > MOST_ITEMS || characters > MOST_CHARACTERS)) {
    characters -= output.firstChild.textContent.length;
    output.firstChild.remove();
  }
}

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
