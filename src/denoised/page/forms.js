// What the chat and the infill share: the settings, and a form that can be stopped.

import { byId } from "./dom.js";

/** Request fields. An empty one is left to the server. */
export function settings() {
  const fields = [...byId("settings-form").elements].filter((each) => each.value !== "");
  return Object.fromEntries(
    fields.map((each) => [each.name, each.type === "number" ? each.valueAsNumber : each.value]),
  );
}

export function onSubmit(form, work) {
  const { send, stop } = form.elements;
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (!stop.hidden) return;
    const controller = new AbortController();
    const swap = (from, to) => {
      const focused = document.activeElement === from;
      [from.hidden, to.hidden] = [true, false];
      if (focused) to.focus();
    };
    stop.onclick = () => controller.abort();
    swap(send, stop);
    try {
      await work(controller.signal);
    } finally {
      swap(stop, send);
    }
  };
  document.addEventListener("keydown", (event) => event.key === "Escape" && stop.click());
}
