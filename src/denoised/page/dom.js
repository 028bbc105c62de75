export const byId = (id) => document.getElementById(id);

/** Strings among the children become text, never markup. */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

/** A screen reader announces every change of a status, even to the same text. */
export function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
  byId(id).hidden = !text;
}
