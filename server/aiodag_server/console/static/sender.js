// Sends what the form holds, and stops it.

import { Problem, run, runLive } from "./api.js";
import { FieldError } from "./controls.js";
import { byId } from "./dom.js";
import { argumentFields } from "./fields.js";
import { forgetReplies, Reply } from "./reply.js";

export class Sender {
  #graph;
  #fields;
  /** Those of each graph that has been shown, so that what was typed outlasts a switch. */
  #keptFields = new Map();
  #onKeyRefused;
  #controller = null;
  #sending = null;

  constructor(onKeyRefused) {
    this.#onKeyRefused = onKeyRefused;
    const form = byId("form");
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.#controller) this.#sending = this.#send();
    });
    form.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
    });
    byId("example").addEventListener("click", () => this.#fields.fillInExample());
    // Aborting closes the connection, at which the server cancels the request on every actor.
    byId("stop").addEventListener("click", () => this.#controller?.abort());
  }

  async open(graph) {
    this.#controller?.abort();
    await this.#sending;
    this.#graph = graph;
    const key = JSON.stringify([graph.name, graph.bare, graph.input_schema, graph.query_schemas]);
    this.#fields = this.#keptFields.get(key) ?? argumentFields(graph);
    this.#keptFields.set(key, this.#fields);
    byId("example").hidden = graph.example === null || this.#fields.elements.length === 0;
    byId("fields").replaceChildren(...this.#fields.elements);
    forgetReplies();
  }

  async #send() {
    this.#setController(new AbortController());
    const { signal } = this.#controller;
    const reply = new Reply(this.#graph);
    try {
      const [{ name }, { live }, body] = [this.#graph, this.#fields, await this.#fields.read()];
      for await (const json of live ? runLive(name, body, live, signal) : run(name, body, signal)) reply.add(json);
      reply.end("Done");
    } catch (error) {
      const isExplained = error instanceof Problem || error instanceof FieldError;
      if (signal.aborted) reply.end("Stopped");
      else reply.end("Failed", isExplained ? error.message : `The connection failed: ${error.message}`);
      if (error.status === 401) this.#onKeyRefused();
    } finally {
      this.#setController(null);
    }
  }

  #setController(controller) {
    this.#controller = controller;
    byId("send").disabled = controller !== null;
    byId("stop").disabled = controller === null;
  }
}
