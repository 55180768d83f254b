// Sends what the form holds, and stops it.

import { Problem, run } from "./api.js";
import { byId } from "./dom.js";
import { argumentFields, FieldError } from "./fields.js";
import { clearReply, Reply, showProblem } from "./reply.js";

export class Sender {
  #graph;
  #fields;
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
    // Aborting closes the connection, at which the server cancels the request on every actor.
    byId("stop").addEventListener("click", () => this.#controller?.abort());
  }

  async open(graph) {
    this.#controller?.abort();
    await this.#sending;
    this.#graph = graph;
    this.#fields = argumentFields(graph);
    byId("fields").replaceChildren(...this.#fields.elements);
    clearReply();
  }

  async #send() {
    this.#setController(new AbortController());
    const { signal } = this.#controller;
    const reply = new Reply(this.#graph.streams);
    try {
      for await (const json of run(this.#graph.name, await this.#fields.read(), signal)) reply.add(json);
      reply.end("Done");
    } catch (error) {
      reply.end(signal.aborted ? "Stopped" : "Failed");
      const isExplained = error instanceof Problem || error instanceof FieldError;
      if (!signal.aborted) showProblem(isExplained ? error.message : `The connection failed: ${error.message}`);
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
