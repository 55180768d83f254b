// Talks to the server. URLs are relative, so that the app can be mounted under any prefix.

import { base64Of } from "./controls.js";

const KEY_ITEM = `aiodag key ${new URL(".", location.href).pathname}`;
const READ_TIMEOUT_MS = 5000;
const MOST_UNSENT_BYTES = 1 << 20;

export class Problem extends Error {
  constructor({ status, title, detail }) {
    super(`${status} ${title}${detail ? `: ${detail}` : ""}`);
    this.status = status;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY_ITEM) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY_ITEM, key.trim());

async function call(path, { headers, ...options }) {
  // With this header, a refusal does not make the browser ask for a password.
  headers = { "x-requested-with": "console", ...headers };
  if (hasKey()) headers.authorization = `Bearer ${sessionStorage.getItem(KEY_ITEM)}`;
  const response = await fetch(path, { headers, cache: "no-store", ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({})); // A proxy's errors are not problems.
  throw new Problem({ title: response.statusText, ...body, status: response.status });
}

const read = async (path) => (await call(path, { signal: AbortSignal.timeout(READ_TIMEOUT_MS) })).json();
const pathOf = (name) => `graphs/${encodeURIComponent(name)}`;

export const graphNames = async () => (await read("graphs")).graphs.map((graph) => graph.name);
export const describe = (name) => read(pathOf(name));

/** Yields the JSON text of the result, or of each item. `body` is the JSON of [args, kwargs]. */
export async function* run(name, body, signal) {
  const headers = { "content-type": "application/json", accept: "application/json", "aiodag-arguments": "split" };
  const response = await call(pathOf(name), { method: "POST", headers, body, signal });
  if (!response.headers.get("content-type")?.startsWith("text/event-stream")) {
    yield await response.text();
    return;
  }
  let event = null;
  for await (const line of lines(response.body)) {
    // Other lines, such as the comments that keep a silent stream open, are passed over.
    if (line.startsWith("event: ")) event = line.slice("event: ".length);
    if (!line.startsWith("data: ")) continue;
    const data = line.slice("data: ".length);
    if (event === "end") return;
    if (event === "error") throw new Problem(JSON.parse(data));
    yield data;
  }
  throw new Error("the stream was cut short");
}

/** Does the same over a WebSocket, while it sends the messages of the `live` field. */
export async function* runLive(name, first, live, signal) {
  const url = new URL(pathOf(name), location.href);
  url.protocol = url.protocol.replace("http", "ws");
  // A browser can set no header here, so the key goes among the subprotocols.
  const key = [...new TextEncoder().encode(sessionStorage.getItem(KEY_ITEM) ?? "")];
  const offered = key.length ? [`aiodag.key.${key.map((byte) => byte.toString(16).padStart(2, "0")).join("")}`] : [];
  const socket = new WebSocket(url, ["aiodag", "aiodag-arguments", ...offered]);
  const arrived = [];
  let [wake, onEnded] = [() => {}, null];
  const push = (entry) => (arrived.push(entry), wake());
  const ended = new Promise((resolve) => (onEnded = () => resolve(false)));
  socket.onopen = () => feed(socket, first, live.messages(ended)).catch(push);
  socket.onmessage = ({ data }) => push(data);
  socket.onclose = () => push(new Error("the WebSocket was refused or cut short"));
  signal.addEventListener("abort", () => (arrived.unshift(signal.reason), wake()));
  try {
    for (;;) {
      if (!arrived.length) await new Promise((resolve) => (wake = resolve));
      const entry = arrived.shift();
      if (entry instanceof Blob) yield `"${await base64Of(entry)}"`;
      else if (typeof entry !== "string") throw entry;
      else if (entry.startsWith('{"item":')) yield entry.slice('{"item":'.length, -1);
      else if (entry.startsWith('{"error":')) throw new Problem(JSON.parse(entry).error);
      else return;
    }
  } finally {
    onEnded();
    socket.close();
  }
}

async function feed(socket, first, messages) {
  socket.send(first);
  for await (const message of messages) {
    while (socket.bufferedAmount > MOST_UNSENT_BYTES && socket.readyState === WebSocket.OPEN)
      await new Promise((resolve) => setTimeout(resolve, 20));
    if (socket.readyState !== WebSocket.OPEN) return;
    socket.send(message);
  }
  if (socket.readyState === WebSocket.OPEN) socket.send("");
}

async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const parts = chunk.value.split("\n");
    parts[0] = unfinished + parts[0];
    unfinished = parts.pop();
    yield* parts;
  }
}
