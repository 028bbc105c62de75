// The server's public API. Paths are relative, so that the page works behind a proxy's prefix.

const KEY = "denoised.key";

export const events = new EventTarget(); // "key-needed"

export class Refusal extends Error {
  constructor(status, error) {
    super(error?.message ?? `the server answered ${status}`);
    this.status = status;
    this.code = error?.code;
  }
}

export const hasKey = () => Boolean(sessionStorage.getItem(KEY));

/** A header holds bytes, and the server compares a key's UTF-8. */
export const setKey = (key) =>
  sessionStorage.setItem(KEY, String.fromCharCode(...new TextEncoder().encode(key)));

export async function call(path, body, signal) {
  const key = sessionStorage.getItem(KEY);
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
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
};

export function inPlainWords(error) {
  if (!(error instanceof Refusal)) return "Failed: the server cannot be reached.";
  const refused = error.status >= 400 && error.status < 500;
  return PLAIN_WORDS[error.code] ?? `${refused ? "Refused" : "Failed"}: ${error.message}`;
}
