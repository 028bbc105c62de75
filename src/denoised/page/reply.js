// One reply: its live canvas, its figures, and the replay of its steps.

import { asCurl, call, inPlainWords, stream } from "./api.js";
import { copyButton } from "./copy.js";
import { byId, count, element } from "./dom.js";
import { rendered } from "./markdown.js";
import { outputLimit } from "./settings.js";

const MOST_FRAMES = 1000;
const REPLAY_MS = 120;
const QUEUE_POLL_MS = 1000;

function paint(spans) {
  return spans.map(({ text, settled, confidence }) => {
    const span = element("span", settled ? "" : "guess", text);
    if (!settled) {
      span.style.setProperty("--confidence", confidence);
      span.title = `${Math.round(100 * confidence)}% sure`;
    }
    return span;
  });
}

/** The spans before the first guess. Later ones can be settled too, but with gaps between them. */
function settledStart(spans) {
  const guess = spans.findIndex((span) => !span.settled);
  return guess < 0 ? spans : spans.slice(0, guess);
}

function cutOffBy(tokens, body, unfinished) {
  if (tokens >= outputLimit(body)) return `at the limit${unfinished}; raise Max tokens under Settings`;
  return `as the model has no room for more${unfinished}; ${body.suffix ? "shorten the texts" : "start a new chat"}`;
}

export class Reply {
  #frames = [];
  #replaying;
  #isReading = false; // the server has reported on the prompt
  #hasMarkdown = false;

  /** `before` and `after` stand around an infill. */
  constructor(parent, before = "", after = "") {
    this.around = [before, after];
    this.root = byId("reply").content.firstElementChild.cloneNode(true);
    this.slider = this.find("input");
    this.slider.oninput = () => {
      clearInterval(this.#replaying);
      this.#lookBack(this.slider.valueAsNumber);
    };
    this.find("[name=replay]").onclick = () => this.replay();
    parent.append(this.root);
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  get hasThought() {
    return Boolean(this.#frames.at(-1)?.reasoning_spans.length);
  }

  tell(text, bad = false) {
    this.#keepInView(() => {
      this.find(".state").textContent = text;
      this.find(".state").classList.toggle("bad", bad);
    });
  }

  note(text) {
    this.#keepInView(() => Object.assign(this.find(".note"), { textContent: text, hidden: false }));
  }

  /** Returns the text that stays on the screen, or null if the request failed. */
  async run(path, makeBody, signal) {
    const began = performance.now();
    const waiting = setInterval(() => this.#explainWait(), QUEUE_POLL_MS);
    this.tell("Waiting for the model…");
    this.root.scrollIntoView({ block: "end" });
    let body, last;
    try {
      body = await makeBody();
      // JSON and an infill are not Markdown.
      const isCode = Boolean(body.response_format || body.suffix);
      this.find(".answer").classList.toggle("code", isCode);
      const live = { stream: true, diffusing: true, return_progress: true };
      for await (const chunk of stream(path, { ...body, ...live }, signal)) {
        if (chunk.prompt_progress && !last) this.#showProgress(chunk.prompt_progress);
        if (!chunk.diffusion_meta) continue;
        if (!last) this.tell("Denoising…");
        last = chunk;
        this.#add(chunk.diffusion_meta);
      }
      const seconds = (performance.now() - began) / 1000;
      if (!isCode) await this.#render();
      this.#sumUp(last, seconds, body);
    } catch (error) {
      this.tell(signal.aborted ? "Stopped." : inPlainWords(error), !signal.aborted);
      if (!signal.aborted) return null;
      if (last) this.#dropGuesses();
    } finally {
      clearInterval(waiting);
      this.finished = true;
      this.#addCopyButtons(() => asCurl(path, body));
      this.#keepInView(() => (this.find(".replay").hidden = !body));
      for (const each of [this.slider, this.find("[name=replay]")]) each.hidden = this.#frames.length < 2;
    }
    return this.#text;
  }

  get #text() {
    return (this.#frames.at(-1)?.spans ?? []).map((span) => span.text).join("");
  }

  show(index) {
    const frame = this.#frames[index];
    const [before, after] = this.around.map((text) => element("span", "given", text));
    this.find(".answer").replaceChildren(before, ...paint(frame.spans), after);
    this.#showMarkdown(this.#hasMarkdown && index === this.#frames.length - 1);
    this.find(".thinking").hidden &&= !frame.reasoning_spans.length;
    this.find(".thinking p").replaceChildren(...paint(frame.reasoning_spans));
    const label = frame.step === null ? "Final" : `Step ${frame.step}`;
    this.find(".step").textContent = label;
    this.slider.value = index;
    this.slider.setAttribute("aria-valuetext", label);
  }

  replay() {
    let index = 0;
    clearInterval(this.#replaying);
    this.#replaying = setInterval(() => {
      this.#lookBack(index);
      if (++index === this.#frames.length) clearInterval(this.#replaying);
    }, REPLAY_MS);
  }

  /** Earlier steps are shown in a box of the final height, so the slider stays under the pointer. */
  #lookBack(index) {
    const box = this.find(".written");
    const isFinal = index === this.#frames.length - 1;
    box.style.height = isFinal ? "" : `${box.getBoundingClientRect().height}px`;
    box.classList.toggle("earlier", !isFinal);
    this.show(index);
  }

  async #render() {
    const nodes = this.#text && (await rendered(this.#text));
    if (!nodes) return;
    this.#hasMarkdown = true;
    this.find(".markdown").replaceChildren(...nodes);
    this.#keepInView(() => this.#showMarkdown(true));
  }

  #showMarkdown(isShown) {
    this.find(".markdown").hidden = !isShown;
    this.find(".answer").hidden = isShown;
  }

  #showProgress({ processed, total }) {
    this.#isReading = true;
    if (processed === total) return this.tell("Denoising…");
    this.tell(`Reading the prompt: ${processed.toLocaleString()} of ${count(total.toLocaleString(), "token")}…`);
  }

  #add(frame) {
    if (this.#frames.length >= MOST_FRAMES) this.#frames = this.#frames.filter((_, i) => i % 2);
    this.slider.max = this.#frames.push(frame) - 1;
    this.#keepInView(() => this.show(this.#frames.length - 1));
  }

  #dropGuesses() {
    const { spans, reasoning_spans } = this.#frames.at(-1);
    this.#add({ step: null, spans: settledStart(spans), reasoning_spans: settledStart(reasoning_spans) });
  }

  /** Follows the reply's end as it grows, unless the user has scrolled away from it. */
  #keepInView(change) {
    const end = () => this.root.getBoundingClientRect().bottom;
    const before = end();
    change();
    const margin = parseFloat(getComputedStyle(this.root).scrollMarginBottom);
    const wasInView = before > 0 && before <= innerHeight + 1;
    if (wasInView && end() > before && end() + margin > innerHeight) this.root.scrollIntoView({ block: "end" });
  }

  #sumUp({ usage, choices }, seconds, body) {
    const tokens = usage.completion_tokens;
    const figures = [`${(tokens / seconds).toFixed(1)} tokens a second`, count(tokens, "token"), count(usage.steps, "step")];
    if (choices[0].finish_reason === "length") {
      const unfinished = body.response_format ? ", so it may not follow the schema" : "";
      figures.push(`cut off ${cutOffBy(tokens, body, unfinished)}`);
    } else if (body.response_format) {
      figures.push(body.response_format.json_schema ? "follows the schema" : "a JSON object");
    }
    this.tell(figures.join(" · "));
    if (body.suffix && !tokens) this.note("The model finds that nothing is missing between the two texts.");
  }

  async #explainWait() {
    const isWaiting = () => !this.#frames.length && !this.#isReading && !this.finished;
    if (!isWaiting()) return;
    const memory = await call("memory").then((response) => response.json()).catch(() => null);
    if (!memory || !isWaiting()) return;
    const { running, queued } = memory;
    this.tell(queued.length ? `Queued: ${running.length} running, ${queued.length} waiting.` : "Reading the prompt…");
  }

  #addCopyButtons(curl) {
    const showSource = (text) => Object.assign(this.find(".curl"), { textContent: text, hidden: false });
    const hiddenReply = () => Object.assign(this.find(".curl"), { textContent: this.#text, hidden: true });
    if (this.#text) this.find(".replay").append(copyButton("Copy reply", hiddenReply, () => showSource(this.#text)));
    this.find(".replay").append(copyButton("Copy as curl", () => showSource(curl())));
  }
}
