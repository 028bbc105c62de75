// A finished reply as Markdown. The server parses it, and no part of it is ever read as HTML.

import { call } from "./api.js";
import { copyButton } from "./copy.js";
import { element } from "./dom.js";

function build(node) {
  if (typeof node === "string") return node;
  // The page's own headings come first in its outline.
  const tag = node.tag.replace(/^h([1-6])$/, (_, level) => `h${Math.min(Number(level) + 2, 6)}`);
  const made = element(tag, tag === "pre" ? "code" : "", ...node.children.map(build));
  if (node.start !== undefined) made.start = node.start;
  if (node.href) Object.assign(made, { href: node.href, title: node.href, target: "_blank", rel: "noreferrer" });
  if (tag === "table") return element("div", "wide", made);
  if (tag !== "pre") return made;
  return element("div", "code-block", made, copyButton("Copy code", () => made));
}

/** Returns null if the server cannot parse it now. The reply then stays as plain text. */
export async function rendered(text) {
  try {
    const response = await call("playground/markdown", { text }, AbortSignal.timeout(5000));
    return (await response.json()).nodes.map(build);
  } catch {
    return null;
  }
}
