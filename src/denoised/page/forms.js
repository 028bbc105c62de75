// Forms: fields that outlast a reload, and work that can be stopped.

export function keepOverReloads(field, name) {
  const key = `denoised.${name}`;
  field.value = sessionStorage.getItem(key) ?? field.value;
  field.addEventListener("input", () => sessionStorage.setItem(key, field.value));
}

/** The page can move under a double click, whose second half must not press another button. */
export const onSingleClick = (button, act) => (button.onclick = (event) => event.detail < 2 && act());

export function onSubmit(form, work) {
  const { send, stop } = form.elements;
  let running = null;
  // Not `disabled`, which would drop the keyboard's focus.
  const setRunning = (controller) => {
    running = controller;
    [send.ariaDisabled, stop.ariaDisabled] = [Boolean(running), !running];
  };
  setRunning(null);
  onSingleClick(stop, () => running?.abort());
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (running) return;
    setRunning(new AbortController());
    try {
      await work(running.signal);
    } finally {
      setRunning(null);
    }
  };
  document.addEventListener("keydown", ({ key, isComposing }) => {
    if (key === "Escape" && !isComposing && !form.closest("[hidden]")) running?.abort();
  });
}
