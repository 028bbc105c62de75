// The server's public API. Paths are relative, so that the page works behind a proxy's prefix.

const KEY = "denoised.key";

export const events = new EventTarget(); // "key-needed"

export class Refusal extends Error {
  constructor(status, error) {
    super(error?.message ?? `the server answered ${status}`);
    this.status = status;
    this.code = error?.code;
    this.param = error?.param;
  }
}

/** What the user entered cannot be sent. */
export class Mistake extends Error {}

/** Parses JSON so that it is sent again with the same numbers. JavaScript rounds those over 2^53. */
export function parseExactly(text) {
  return JSON.parse(text, (_, value, context) => {
    if (typeof value !== "number" || Math.abs(value) <= Number.MAX_SAFE_INTEGER) return value;
    if (!JSON.rawJSON) throw new Mistake("this browser would round so large a number.");
    return JSON.rawJSON(context.source);
  });
}

export const hasKey = () => Boolean(sessionStorage.getItem(KEY));

/** A header holds bytes, and the server compares a key's UTF-8. */
export const setKey = (key) =>
  sessionStorage.setItem(KEY, String.fromCharCode(...new TextEncoder().encode(key)));

export async function call(path, body, signal) {
  const key = sessionStorage.getItem(KEY);
  // By this header the server knows its own page, even where a proxy has rewritten Host.
  const headers = { "X-Denoised-Playground": "1" };
  if (key) headers.Authorization = `Bearer ${key}`;
  if (body) headers["Content-Type"] = "application/json";
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  if (response.ok) return response;
  if (response.status === 401 && key === sessionStorage.getItem(KEY)) {
    events.dispatchEvent(new Event("key-needed"));
  }
  throw new Refusal(response.status, (await response.json().catch(() => ({}))).error);
}

export async function* stream(path, body, signal) {
  const response = await call(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(200, chunk.error);
      yield chunk;
    }
  }
  throw new TypeError("the stream ended early");
}

export function asCurl(path, body) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quoted(new URL(path, location.href).href)}`,
    ...(hasKey() ? ['-H "Authorization: Bearer $API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${quoted(JSON.stringify(body))}`,
  ].join(" \\\n  ");
}

const PLAIN_WORDS = {
  model_loading: "The model is still loading.",
  engine_restarting: "The engine is restarting.",
  shutting_down: "The server is shutting down.",
  invalid_api_key: "Refused: the server needs an API key.",
  queue_full: "Refused: the queue is full. Try again soon.",
  queue_timeout: "Refused: it waited too long in the queue. Try again soon.",
  context_length_exceeded: "Refused: this is too long for the model. Shorten it, or start a new chat.",
};
// What the page calls each of the API's fields.
const LABELS = {
  max_tokens: "Max tokens",
  messages: "Message",
  preset: "Preset",
  prompt: "Before the hole",
  reasoning_effort: "Thinking",
  response_format: "JSON schema",
  seed: "Seed",
  suffix: "After the hole",
  temperature: "Temperature",
};

function withLabels({ message, param }) {
  const label = LABELS[param?.match(/^\w+/)?.[0]];
  const text = label && message.startsWith(`${param}: `) ? label + message.slice(param.length) : message;
  return text.replace(", or turn strict off", "").replaceAll("max_tokens", LABELS.max_tokens);
}

export function inPlainWords(error) {
  if (error instanceof Mistake) return `Not sent: ${error.message}`;
  if (error.name === "TimeoutError") return "The server is not answering.";
  if (!(error instanceof Refusal)) return "Failed: the server cannot be reached.";
  const refused = error.status >= 400 && error.status < 500;
  return PLAIN_WORDS[error.code] ?? `${refused ? "Refused" : "Failed"}: ${withLabels(error)}`;
}
