// Feeds a live input: files in pieces, or the lines of a text. It may be kept open, for more of them.

import { FieldError } from "./controls.js";
import { element } from "./dom.js";

const PIECE_BYTES = 32 << 10;

export class LiveField {
  #name;
  #schema;
  #control;
  #keepsOpen = element("input", { type: "checkbox", name: "keep open" });
  #more = element("button", { type: "button", disabled: "" }, "Send more");
  #end = element("button", { type: "button", disabled: "" }, "End input");

  constructor(name, { items: schema }, id) {
    [this.#name, this.#schema] = [name, schema];
    const takesFiles = schema.contentEncoding === "base64";
    this.#control = takesFiles
      ? element("input", { type: "file", multiple: "", name, id })
      : element("textarea", { rows: 3, name, id });
    const hint = takesFiles ? "live, from files" : `live, one ${schema.type === "string" ? "text" : "JSON value"} on each line`;
    const label = element("label", { for: id }, name, " ", element("span", { class: "muted" }, hint));
    const keeping = element("label", { class: "muted" }, this.#keepsOpen, " Keep the input open");
    const actions = element("div", { class: "actions" }, keeping, this.#more, this.#end);
    this.element = element("div", { class: "field" }, element("div", { class: "caption" }, label), this.#control, actions);
  }

  /** It is sent apart from the other inputs. */
  async read() {}

  fill(values) {
    if (this.#control.type === "file") return;
    const asLine = (value) => (this.#schema.type === "string" ? value : JSON.stringify(value));
    this.#control.value = (values ?? []).map(asLine).join("\n");
  }

  /** Yields each message: a Blob, or JSON text. `ended` is resolved when the request has ended. */
  async *messages(ended) {
    try {
      const clickOn = (button) => new Promise((resolve) => (button.onclick = () => resolve(button)));
      for (let pressed = this.#more; [this.#more, this.#end].includes(pressed); ) {
        yield* this.#control.type === "file" ? this.#pieces() : this.#lines();
        if (!this.#keepsOpen.checked || pressed === this.#end) return;
        this.#control.value = "";
        this.#more.disabled = this.#end.disabled = false;
        pressed = await Promise.race([clickOn(this.#more), clickOn(this.#end), ended]);
        this.#more.disabled = this.#end.disabled = true;
      }
    } finally {
      this.#more.disabled = this.#end.disabled = true;
    }
  }

  *#pieces() {
    for (const file of [...this.#control.files]) {
      const size = this.#schema.contentMediaType ? Infinity : PIECE_BYTES; // Each image is one item.
      for (let at = 0; at < file.size; at += size) yield file.slice(at, Math.min(at + size, file.size));
    }
  }

  #lines() {
    return this.#control.value.split("\n").filter((line) => line.trim()).map((line) => this.#json(line));
  }

  #json(line) {
    if (this.#schema.type === "string") return JSON.stringify(line);
    try {
      JSON.parse(line);
      return line;
    } catch {
      if (!this.#schema.type) return JSON.stringify(line);
      throw new FieldError(`each line of ${this.#name} must be JSON, and this is not: ${line.slice(0, 60)}`);
    }
  }
}
