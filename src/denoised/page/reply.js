// One reply: its live canvas, its figures, and the replay of its steps.

import { asCurl, call, inPlainWords, stream } from "./api.js";
import { byId, element } from "./dom.js";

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

export class Reply {
  #frames = [];
  #replaying;

  /** `before` and `after` stand around an infill. */
  constructor(parent, before = "", after = "") {
    this.around = [before, after];
    this.root = byId("reply").content.firstElementChild.cloneNode(true);
    this.slider = this.find("input");
    this.slider.oninput = () => {
      clearInterval(this.#replaying);
      this.show(this.slider.valueAsNumber);
    };
    this.find("[name=replay]").onclick = () => this.replay();
    parent.append(this.root);
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  tell(text, bad = false) {
    this.find(".state").textContent = text;
    this.find(".state").classList.toggle("bad", bad);
  }

  /** Returns the text, or null unless the reply was finished. */
  async run(path, body, signal) {
    const began = performance.now();
    const waiting = setInterval(() => this.#explainWait(), QUEUE_POLL_MS);
    this.find("[name=curl]").onclick = () => this.#copy(asCurl(path, body));
    this.tell("Waiting for the model…");
    let last;
    try {
      for await (const chunk of stream(path, { ...body, stream: true, diffusing: true }, signal)) {
        if (!chunk.diffusion_meta) continue;
        if (!last) this.tell("Denoising…");
        last = chunk;
        this.#add(chunk.diffusion_meta);
      }
      this.#sumUp(last, (performance.now() - began) / 1000);
      return last.diffusion_meta.spans.map((span) => span.text).join("");
    } catch (error) {
      this.tell(signal.aborted ? "Stopped." : inPlainWords(error), !signal.aborted);
      return null;
    } finally {
      clearInterval(waiting);
      this.finished = true;
      this.find(".replay").hidden = false;
      for (const each of [this.slider, this.find("[name=replay]")]) each.hidden = this.#frames.length < 2;
    }
  }

  show(index) {
    const frame = this.#frames[index];
    const [before, after] = this.around.map((text) => element("span", "given", text));
    this.find(".answer").replaceChildren(before, ...paint(frame.spans), after);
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
      this.show(index);
      if (++index === this.#frames.length) clearInterval(this.#replaying);
    }, REPLAY_MS);
  }

  #add(frame) {
    if (this.#frames.length >= MOST_FRAMES) this.#frames = this.#frames.filter((_, i) => i % 2);
    const page = document.documentElement;
    const following = page.scrollHeight - page.scrollTop - page.clientHeight < 80;
    this.slider.max = this.#frames.push(frame) - 1;
    this.show(this.#frames.length - 1);
    if (following) page.scrollTop = page.scrollHeight;
  }

  #sumUp({ usage, choices }, seconds) {
    const tokens = usage.completion_tokens;
    const figures = [`${(tokens / seconds).toFixed(1)} tokens a second`, `${tokens} tokens`, `${usage.steps} steps`];
    if (choices[0].finish_reason === "length") figures.push("cut off at the limit");
    this.tell(figures.join(" · "));
  }

  async #explainWait() {
    const isWaiting = () => !this.#frames.length && !this.finished;
    if (!isWaiting()) return;
    const memory = await call("memory").then((response) => response.json(), () => null);
    if (!memory || !isWaiting()) return;
    const { running, queued } = memory;
    this.tell(queued.length ? `Queued: ${running.length} running, ${queued.length} waiting.` : "Reading the prompt…");
  }

  async #copy(command) {
    // It is shown too, as a page on plain HTTP has no clipboard.
    Object.assign(this.find("pre"), { textContent: command, hidden: false });
    const button = this.find("[name=curl]");
    try {
      await navigator.clipboard.writeText(command);
      button.textContent = "Copied";
      setTimeout(() => (button.textContent = "Copy as curl"), 1500);
    } catch {
      getSelection().selectAllChildren(this.find("pre"));
    }
  }
}
