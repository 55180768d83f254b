// Makes a form's fields from JSON schemas.
//
// A field has an `element`, and a `read()` that gives its value as JSON text, or undefined to leave it to the server.
// Values stay text all the way, because JavaScript's numbers would round a long integer and turn 1.0 into 1.

import { element } from "./dom.js";

const SAMPLES = { string: "text", integer: 1, number: 0.5, boolean: true };

export class FieldError extends Error {}

/** The whole form. It reads as [args, kwargs]. */
export function argumentFields({ bare, input_schema: schema, query_schemas: queryKeywords }) {
  const byKeyword = !bare && schema.type === "object";
  const items = bare ? [schema] : (schema.prefixItems ?? []);
  const positional = items.map((item, at) => field(bare ? "input" : `inp[${at}]`, item, bare || at < schema.minItems));
  const required = Object.keys(queryKeywords).filter((name) => !("default" in queryKeywords[name]));
  const keywords = objectFields(byKeyword ? schema : { properties: queryKeywords, required });
  return {
    elements: [...positional.map((each) => each.element), ...keywords.elements],
    async read() {
      const args = await Promise.all(positional.map((each) => each.read()));
      while (args.length && args.at(-1) === undefined) args.pop();
      const filled = args.map((text, at) => text ?? JSON.stringify(items[at].default ?? null));
      return `[[${filled.join(",")}],${await keywords.read()}]`;
    },
  };
}

function objectFields({ properties, required = [] }) {
  const fields = Object.entries(properties).map(([name, schema]) => [
    name,
    field(name, schema, required.includes(name)),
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
  };
}

function field(name, declared, isRequired) {
  const options = declared.anyOf?.filter((each) => each.type !== "null") ?? [];
  const schema = options.length === 1 ? { ...options[0], ...declared } : declared;
  const isNullable = options.length < (declared.anyOf?.length ?? 0);

  if (schema.properties && isRequired && !isNullable) {
    const { elements, read } = objectFields(schema);
    return { element: element("fieldset", {}, element("legend", {}, name), ...elements), read };
  }

  const { control, hint, json, emptyIsText } = controlFor(name, schema, isNullable);
  control.name = name;
  control.required = isRequired && !isNullable && !emptyIsText;
  const initial = control.value;
  const caption = element(
    "span",
    {},
    name,
    " ",
    element("span", { class: "muted" }, isRequired ? hint : `${hint}, optional`),
  );
  const description = schema.description ? [element("span", { class: "muted" }, schema.description)] : [];
  return {
    element: element("label", {}, caption, control, ...description),
    async read() {
      if (!isRequired && control.value === initial) return undefined;
      if (control.value !== "") return json();
      return isNullable ? "null" : emptyIsText ? '""' : undefined;
    },
  };
}

function controlFor(name, schema, isNullable) {
  const preset = schema.default ?? undefined;
  const choices = schema.enum ?? ("const" in schema ? [schema.const] : schema.type === "boolean" && [false, true]);
  if (choices) {
    const control = element("select", {});
    if (isNullable || preset === undefined) control.add(new Option("", ""));
    for (const choice of choices) control.add(new Option(choice, JSON.stringify(choice), false, choice === preset));
    return { control, hint: schema.type ?? "choice", json: () => control.value };
  }
  if (schema.contentEncoding === "base64") {
    const control = element("input", { type: "file" });
    return { control, hint: "bytes", json: async () => `"${await base64Of(control.files[0])}"` };
  }
  if (schema.type === "integer" || schema.type === "number") {
    const control = element("input", {
      type: "number",
      step: schema.type === "integer" ? 1 : "any",
      value: preset ?? "",
    });
    // The browser takes ".5" and "007", and JSON does not.
    return {
      control,
      hint: schema.type,
      json: () => (isJson(control.value) ? control.value : `${control.valueAsNumber}`),
    };
  }
  if (schema.type === "string") {
    const control = element("textarea", { rows: 2 }, preset ?? "");
    return { control, hint: "text", emptyIsText: true, json: () => JSON.stringify(control.value) };
  }
  const takesText = schema.anyOf?.some((each) => each.type === "string") ?? !schema.type;
  const placeholder = takesText ? "" : JSON.stringify(sampleOf(schema));
  const control = element(
    "textarea",
    { rows: 2, class: "code", spellcheck: false, placeholder },
    JSON.stringify(preset) ?? "",
  );
  return {
    control,
    hint: takesText ? "text or JSON" : "JSON",
    json() {
      if (isJson(control.value)) return control.value;
      if (takesText) return JSON.stringify(control.value);
      throw new FieldError(`${name} must be JSON, such as ${placeholder}`);
    },
  };
}

function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

function sampleOf(declared) {
  const schema = declared.anyOf?.[0] ?? declared;
  if (schema.enum) return schema.enum[0];
  if (schema.type === "array") return (schema.prefixItems ?? [schema.items ?? {}]).map(sampleOf);
  if (schema.type !== "object") return SAMPLES[schema.type] ?? 1;
  if (!schema.properties) return { key: sampleOf(schema.additionalProperties ?? {}) };
  return Object.fromEntries((schema.required ?? []).map((name) => [name, sampleOf(schema.properties[name])]));
}

function base64Of(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(file.size ? reader.result.slice(reader.result.lastIndexOf(",") + 1) : "");
    reader.onerror = () => reject(new FieldError(`${file.name} cannot be read`));
    reader.readAsDataURL(file);
  });
}
