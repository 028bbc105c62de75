import { element } from "./dom.js";

const CONFIRMING_MS = 1500;

/** `source` gives the element whose text is copied. A page on plain HTTP can only select it. */
export function copyButton(label, source, reveal = () => {}) {
  const button = element("button", "", label);
  button.type = "button";
  button.onclick = async () => {
    const shown = source();
    try {
      await navigator.clipboard.writeText(shown.textContent);
      button.textContent = "Copied";
      setTimeout(() => (button.textContent = label), CONFIRMING_MS);
    } catch {
      reveal();
      getSelection().selectAllChildren(shown);
    }
  };
  return button;
}
