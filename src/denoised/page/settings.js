// The settings and the schema, as request fields. They outlast a reload.

import { Mistake, parseExactly } from "./api.js";
import { byId, setText } from "./dom.js";
import { keepOverReloads } from "./forms.js";

const fields = [...byId("settings-form").elements];
const schema = byId("schema");
const KEYWORDS = ["type", "properties", "items", "prefixItems", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"];

const isSet = (field) => field.value.trim() !== "";
const labelOf = (field) => field.labels[0].firstChild.textContent.trim();
const isObject = (value) => value?.constructor === Object;

function valueOf(field) {
  if (field.type !== "number") return field.value;
  return /^-?[1-9]\d*$/.test(field.value) ? parseExactly(field.value) : field.valueAsNumber;
}

function allowedIn({ min, max, step }) {
  const range = max ? ` from ${min} to ${max}` : min && ` of at least ${min}`;
  return `a ${step === "1" ? "whole " : ""}number${range}`;
}

/** The server's own limit is the field's placeholder. */
export const outputLimit = (body) => body.max_tokens ?? (Number(byId("settings-form").elements.max_tokens.placeholder) || Infinity);

/** An empty field is left to the server. */
export function settings() {
  const wrong = fields.find((each) => !each.validity.valid);
  if (wrong) throw new Mistake(`${labelOf(wrong)}, under Settings, must be ${allowedIn(wrong)}.`);
  return Object.fromEntries(fields.filter(isSet).map((each) => [each.name, valueOf(each)]));
}

/** People paste a schema with any of the wrappers that OpenAI's API has around it. */
function unwrapped(value) {
  const inner = [value?.response_format, value?.json_schema, value?.schema].find(isObject);
  return inner ? unwrapped(inner) : value;
}

export function responseFormat() {
  if (!isSet(schema)) return {};
  let given;
  try {
    given = unwrapped(parseExactly(schema.value));
  } catch (error) {
    throw error instanceof Mistake ? error : new Mistake(`the schema is not JSON. ${error.message}`);
  }
  if (given?.type === "json_object") return { response_format: { type: "json_object" } };
  if (!isObject(given) || !KEYWORDS.some((keyword) => keyword in given)) {
    throw new Mistake('the schema would allow any reply. Give it a "type", as in {"type": "object"}.');
  }
  // Unless it is strict, the server skips what it cannot enforce.
  const json_schema = { name: "reply", schema: given, strict: true };
  return { response_format: { type: "json_schema", json_schema } };
}

/** A folded panel goes on applying, so its heading says what is set. */
function showSigns() {
  setText("schema-sign", isSet(schema) ? "on" : "");
  const shown = (field) => `${labelOf(field)} ${field.selectedOptions?.[0].text ?? field.value}`;
  setText("settings-sign", fields.filter(isSet).map(shown).join(", "));
}

export function startSettings() {
  for (const field of [...fields, schema]) {
    keepOverReloads(field, field.name);
    field.addEventListener("input", showSigns);
  }
  showSigns();
}
