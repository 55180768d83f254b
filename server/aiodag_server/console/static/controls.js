// Makes the control for one value of a JSON schema. `json()` gives what it holds as JSON text, and `put(value)` sets it.

import { element } from "./dom.js";

export class FieldError extends Error {}

export function controlFor(name, schema, isNullable, sample) {
  const preset = schema.default ?? undefined;
  const choices = schema.enum ?? ("const" in schema ? [schema.const] : schema.type === "boolean" && [false, true]);
  if (choices) return choice(choices, schema.type, preset, isNullable);
  if (schema.contentEncoding === "base64") return file(schema, false);
  if (schema.items?.contentEncoding === "base64") return file(schema.items, true);
  if (schema.type === "integer" || schema.type === "number") return number(schema.type, preset);
  if (schema.type === "string") return text(preset, sample);
  const options = schema.anyOf ?? schema.oneOf ?? [schema];
  if (options.some((each) => each.type === "string" || !each.type)) return textOrJson(name, options, preset, sample);
  return json(name, preset, sample);
}

function choice(choices, type, preset, isNullable) {
  const control = element("select", {});
  if (isNullable || preset === undefined) control.add(new Option("", ""));
  for (const each of choices) control.add(new Option(each, JSON.stringify(each), false, each === preset));
  const put = (value) => (control.value = JSON.stringify(value));
  return { control, hint: type ?? "choice", json: () => control.value, put };
}

function file({ contentMediaType }, isList) {
  const control = element("input", { type: "file", accept: contentMediaType ?? "" });
  control.multiple = isList;
  return {
    control,
    hint: `${contentMediaType?.split("/")[0] ?? "bytes"}${isList ? ", one or more files" : ""}`,
    async json() {
      const texts = await Promise.all([...control.files].map(base64Of));
      return JSON.stringify(isList ? texts : texts[0]);
    },
    put(value) {
      if (control.files.length) return; // A file that the user chose is the better example.
      const transfer = new DataTransfer();
      for (const base64 of [value].flat())
        transfer.items.add(new File([bytesOf(base64)], "example"));
      control.files = transfer.files;
    },
  };
}

function number(type, preset) {
  const control = element("input", { type: "number", step: type === "integer" ? 1 : "any" });
  control.value = preset ?? "";
  return {
    control,
    hint: type,
    // The browser takes ".5" and "007", and JSON does not.
    json: () => (parsed(control.value) === undefined ? `${control.valueAsNumber}` : control.value),
    put: (value) => (control.value = value),
  };
}

function text(preset, sample) {
  const control = element("textarea", { rows: 2, placeholder: preset === undefined ? (sample ?? "") : "" });
  control.value = preset ?? "";
  const put = (value) => (control.value = value);
  return { control, hint: "text", emptyIsText: true, json: () => JSON.stringify(control.value), put };
}

function json(name, preset, sample) {
  const placeholder = JSON.stringify(sample) ?? "";
  const control = element("textarea", { rows: 2, class: "code", spellcheck: false, placeholder });
  control.value = JSON.stringify(preset) ?? "";
  return {
    control,
    hint: "JSON",
    json() {
      if (parsed(control.value) !== undefined) return control.value;
      throw new FieldError(`${name} must be JSON${placeholder && `, such as ${placeholder}`}`);
    },
    put: (value) => (control.value = JSON.stringify(value)),
  };
}

/** 2024 may be a text or a number. A picker shows which it is taken for, and once it is set by hand it stays. */
function textOrJson(name, options, preset, sample) {
  const asJson = json(name, undefined, typeof sample === "string" ? undefined : sample);
  const { control } = asJson;
  const picker = element("select", { "aria-label": `Send ${name} as` }, new Option("text"), new Option("JSON"));
  const isFreeText = (each) => each.type === "string" && !(each.enum || each.const || each.format || each.pattern);
  // Where no type is declared, the server's example tells whether the name is that of a text.
  const prefersText = options.some((each) => isFreeText(each) || (!each.type && typeof sample === "string"));

  function isMeantAsJson(value) {
    if (!prefersText) return value !== undefined;
    const type = Array.isArray(value) ? "array" : typeof value;
    return value instanceof Object && options.some((each) => (each.type ?? type) === type);
  }

  function put(value) {
    picker.value = typeof value === "string" ? "text" : "JSON";
    control.value = typeof value === "string" ? value : JSON.stringify(value);
  }

  let isPicked = false;
  picker.addEventListener("change", () => (isPicked = true));
  control.addEventListener("input", () => {
    if (!isPicked) picker.value = isMeantAsJson(parsed(control.value)) ? "JSON" : "text";
  });
  if (preset !== undefined) put(preset);
  return { control, picker, put, json: () => (picker.value === "text" ? JSON.stringify(control.value) : asJson.json()) };
}

/** Undefined if `text` is not JSON. */
function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

export function bytesOf(base64) {
  return Uint8Array.from(atob(base64), (each) => each.charCodeAt(0));
}

export function base64Of(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(file.size ? reader.result.slice(reader.result.lastIndexOf(",") + 1) : "");
    reader.onerror = () => reject(new FieldError(`${file.name} cannot be read`));
    reader.readAsDataURL(file);
  });
}
