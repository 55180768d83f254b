// Makes a form's fields from JSON schemas.
//
// A field has an `element`, a `read()` that gives its value as JSON text, or undefined to leave it to the server, and
// a `fill(value)`, which resets it for undefined.
// Values stay text all the way, because JavaScript's numbers would round a long integer and turn 1.0 into 1.

import { controlFor } from "./controls.js";
import { element } from "./dom.js";
import { LiveField } from "./live.js";

let fieldCount = 0;

/** The whole form. It reads as [args, kwargs] or, with a live input, as [args, kwargs, the key of that input]. */
export function argumentFields({ bare, input_schema: schema, query_schemas: queryKeywords, ...graph }) {
  const byKeyword = !bare && schema.type === "object";
  const split = ({ body, query }) => (byKeyword ? [[], body] : [bare ? [body] : body, query]);
  const [sampleArgs, sampleKwargs] = graph.full_example ? split(graph.full_example) : [[], {}];

  const items = bare ? [schema] : (schema.prefixItems ?? []);
  // A socket feeds one live input. Any other is given as a list.
  const named = byKeyword ? schema.properties : queryKeywords;
  const [liveKey, liveSchema] = [...items.entries(), ...Object.entries(named)].find(([, each]) => each["x-live"]) ?? [];
  const nameAt = (at) => (bare ? "input" : `inp[${at}]`);
  const liveName = typeof liveKey === "number" ? nameAt(liveKey) : liveKey;
  const live = liveSchema && new LiveField(liveName, liveSchema, `field-${fieldCount++}`);
  const positional = items.map((item, at) =>
    at === liveKey ? live : field(nameAt(at), item, bare || at < schema.minItems, sampleArgs[at]),
  );
  const required = Object.keys(queryKeywords).filter((name) => !("default" in queryKeywords[name]));
  const keywords = objectFields(byKeyword ? schema : { properties: queryKeywords, required }, sampleKwargs, liveKey, live);
  return {
    live,
    elements: [...positional.map((each) => each.element), ...keywords.elements],
    async read() {
      const args = await Promise.all(positional.map((each) => each.read()));
      while (args.length && args.at(-1) === undefined) args.pop();
      const filled = args.map((text, at) => text ?? JSON.stringify(items[at].default ?? null));
      const others = filled.filter((_, at) => at !== liveKey);
      return `[[${others.join(",")}],${await keywords.read()}${live ? `,${JSON.stringify(liveKey)}` : ""}]`;
    },
    fillInExample() {
      const [args, kwargs] = split(graph.example);
      positional.forEach((each, at) => each.fill(args[at]));
      keywords.fill(kwargs);
    },
  };
}

function objectFields({ properties, required = [] }, sample, liveKey, live) {
  const fields = Object.entries(properties).map(([name, schema]) => [
    name,
    name === liveKey ? live : field(name, schema, required.includes(name), sample?.[name]),
  ]);
  return {
    elements: fields.map(([, each]) => each.element),
    async read() {
      const members = [];
      for (const [name, each] of fields) {
        const text = await each.read();
        if (text !== undefined) members.push(`${JSON.stringify(name)}:${text}`);
      }
      return `{${members.join(",")}}`;
    },
    fill(values) {
      for (const [name, each] of fields) each.fill(values?.[name]);
    },
  };
}

/** `sample` is a value that the schema admits, if the server found one. */
function field(name, declared, isRequired, sample) {
  const options = declared.anyOf?.filter((each) => each.type !== "null") ?? [];
  const schema = options.length === 1 ? { ...options[0], ...declared } : declared;
  const isNullable = options.length < (declared.anyOf?.length ?? 0);

  if (schema.properties && isRequired && !isNullable) {
    const { elements, read, fill } = objectFields(schema, sample);
    return { element: element("fieldset", {}, element("legend", {}, name), ...elements), read, fill };
  }

  const { control, hint, json, put, emptyIsText, picker = "" } = controlFor(name, schema, isNullable, sample);
  control.name = name;
  control.id = `field-${fieldCount++}`;
  control.required = isRequired && !isNullable && !emptyIsText;
  const initial = control.value;
  const notes = [hint, !isRequired && "optional"].filter(Boolean).join(", ");
  const label = element("label", { for: control.id }, name, " ", element("span", { class: "muted" }, notes));
  const caption = element("div", { class: "caption" }, label, picker);
  const description = schema.description ? element("span", { class: "muted" }, schema.description) : "";
  return {
    element: element("div", { class: "field" }, caption, control, description),
    async read() {
      if (!isRequired && control.value === initial) return undefined;
      if (control.value !== "") return json();
      return isNullable ? "null" : emptyIsText ? '""' : undefined;
    },
    fill(value) {
      if (value === undefined || (value === null && isNullable)) control.value = initial;
      else put(value);
    },
  };
}
