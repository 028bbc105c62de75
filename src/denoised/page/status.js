// The status tab, from /memory and /metrics.

import { byId, count, element, setText } from "./dom.js";

const RECENT_SAMPLES = 3; // the figure is the present speed, and the bars are its past
const PARTS = { model: "Model", images: "Images", pool: "Warm contexts", cache: "Prompt cache", active: "Requests" };
const WAITS_FOR = {
  engine: "the engine",
  concurrency: "a running request to end",
  context_pool: "a warm context",
  memory_limit: "memory",
  free_memory: "free memory",
  queue_order: "its turn",
};
const SAMPLES = 60;
let samples = []; // of the count of tokens written
let updated = null;

function size(bytes) {
  const mib = bytes / 2 ** 20;
  return mib < 1024 ? `${Math.round(mib)} MiB` : `${(mib / 1024).toFixed(1)} GiB`;
}

function device(memory) {
  const [bar, legend] = [element("div", "bar"), element("div", "row legend")];
  const sizes = { ...memory, images_bytes: memory.projector_bytes + memory.image_buffer_bytes };
  let used = 0;
  for (const [part, title] of Object.entries(PARTS)) {
    const bytes = sizes[`${part}_bytes`];
    if (part === "images" && !bytes) continue;
    const [stretch, entry] = [element("span"), element("span", "", `${title} ${size(bytes)}`)];
    for (const each of [stretch, entry]) each.style.setProperty("--colour", `var(--${part})`);
    stretch.style.width = `${(100 * bytes) / memory.limit_bytes}%`;
    bar.append(stretch);
    legend.append(entry);
    used += bytes;
  }
  const title = `${memory.name}: ${size(used)} of ${size(memory.limit_bytes)}`;
  return element("div", "", element("p", "", title), bar, legend);
}

function stateOf({ paused, waits_for: obstacle }) {
  if (!obstacle) return "Running";
  const awaited = WAITS_FOR[obstacle] ?? obstacle;
  return paused ? `Paused, waits for ${awaited}` : `Waits for ${awaited}`;
}

function memoryOf({ pooled, cost_bytes: cost }) {
  return pooled ? "A warm context" : size(cost);
}

function showRequests({ running, queued, paused_requests: paused, default_requests_that_fit: room }) {
  const counts = [`${running.length - paused} running`];
  if (paused) counts.push(`${paused} paused`);
  counts.push(`${queued.length} queued`, `room for ${room} more`);
  byId("request-counts").textContent = `${counts.join(", ")}.`;
  const rows = [...running, ...queued].map((request) => {
    const cells = [request.request_id, stateOf(request), `${request.age_s.toFixed(0)} s`, memoryOf(request)];
    return element("tr", "", ...cells.map((cell) => element("td", "", cell)));
  });
  byId("requests").hidden = !rows.length;
  byId("requests").tBodies[0].replaceChildren(...rows);
}

function showContexts({ context_pool_size: total, context_pool_available: free }) {
  const boxes = Array.from({ length: total }, (_, index) => element("span", index < total - free ? "used" : ""));
  byId("context-counts").textContent = `Warm contexts in use: ${total - free} of ${total}.`;
  byId("contexts").replaceChildren(...boxes);
}

function showThroughput(tokens) {
  if (tokens < samples.at(-1)?.tokens) samples = []; // the server has restarted
  samples = [...samples.slice(-SAMPLES), { tokens, seconds: performance.now() / 1000 }];
  const rate = (from, to) => (to.tokens - from.tokens) / (to.seconds - from.seconds || 1);
  const rates = samples.slice(1).map((each, index) => rate(samples[index], each));
  const [first, last] = [samples.at(-RECENT_SAMPLES) ?? samples[0], samples.at(-1)];
  const seconds = Math.round(last.seconds - first.seconds);
  byId("throughput").textContent = seconds ? `${rate(first, last).toFixed(1)} tokens a second in the last ${seconds} s.` : "Measuring…";
  const highest = Math.ceil(Math.max(...rates, 1));
  byId("history-scale").textContent = `The last two minutes, from 0 up to ${count(highest, "token")} a second:`;
  const bars = rates.map((each) => {
    const bar = element("span");
    bar.style.height = `${(100 * each) / highest}%`;
    bar.title = `${each.toFixed(1)} tokens a second`;
    return bar;
  });
  byId("history").replaceChildren(...bars);
}

export function showStatus(memory, metrics) {
  byId("devices").replaceChildren(...memory.devices.map(device));
  showRequests(memory);
  showContexts(memory);
  showThroughput(Number(metrics.match(/^denoised_generated_tokens_total (\S+)/m)[1]));
  updated = new Date();
  setText("stale", "");
  byId("figures").hidden = false;
}

/** Old figures are taken away, so that nobody reads them as live. */
export function markStale() {
  samples = [];
  setText("stale", updated ? `No figures have come since ${updated.toLocaleTimeString()}.` : "No figures have come yet.");
  byId("figures").hidden = true;
}
