// The tabs, the key, and the watch on the server.

import { call, events, hasKey, inPlainWords, setKey } from "./api.js";
import { startChat } from "./chat.js";
import { byId, setText } from "./dom.js";
import { startInfill } from "./infill.js";
import { startPictures } from "./pictures.js";
import { startSettings } from "./settings.js";
import { markStale, showStatus } from "./status.js";

const WATCH_MS = 2000;
const PATIENCE_MS = 5000;
const tabs = [...document.querySelectorAll("[role=tab]")];
const viewOf = (tab) => tab.getAttribute("aria-controls");
let watching = false;

function select(chosen) {
  for (const tab of tabs) {
    tab.ariaSelected = tab === chosen;
    tab.tabIndex = tab === chosen ? 0 : -1;
    byId(viewOf(tab)).hidden = tab !== chosen;
  }
  byId("settings").hidden = !byId("status").hidden;
  sessionStorage.setItem("denoised.tab", viewOf(chosen));
  watch();
}

async function refresh(read) {
  const memory = await (await read("memory")).json();
  showStatus(memory, await (await read("metrics")).text());
  const props = await (await read("props")).json();
  const limit = props.default_generation_settings.params.max_tokens;
  byId("model").textContent = props.model_alias;
  byId("add-picture").hidden = !props.modalities.vision;
  byId("settings-form").elements.max_tokens.placeholder = limit > 0 ? limit : "no limit";
  if (!byId("key").value) byId("key-form").hidden = true;
}

async function watch() {
  if (document.hidden) return markStale();
  if (watching) return;
  watching = true;
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const read = (path) => call(path, undefined, signal);
  // A draining server is not healthy, but its figures are still live.
  const [health, figures] = await Promise.allSettled([read("health"), refresh(read)]);
  if (figures.reason) markStale();
  const problem = [health.reason, figures.reason].find((error) => error && error.status !== 401);
  setText("notice", problem ? inPlainWords(problem) : "");
  watching = false;
}

tabs.forEach((tab, index) => {
  tab.onclick = () => select(tab);
  tab.onkeydown = ({ key }) => {
    const target = { ArrowRight: (index + 1) % tabs.length, ArrowLeft: index - 1, Home: 0, End: -1 }[key];
    if (target === undefined) return;
    select(tabs.at(target));
    tabs.at(target).focus();
  };
});

// The form never takes the focus: someone may be typing.
events.addEventListener("key-needed", () => {
  const first = "This server needs an API key. It is kept until you close this tab.";
  setText("key-reason", hasKey() ? "The server refused that API key. Enter another." : first);
  byId("key-form").hidden = false;
});

// The focus stays in the form until a key is accepted, or the next try would be typed as a message.
byId("key-form").onsubmit = async (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  event.target.reset();
  const isRefused = await call("props").then(() => false, (error) => error.status === 401);
  if (isRefused || byId("key").value) return;
  event.target.hidden = true;
  byId("message").focus();
  watch();
};

// What gets the focus must not scroll to a place under the sticky header.
const header = document.querySelector("header");
new ResizeObserver(() => {
  document.documentElement.style.scrollPaddingTop = `${header.offsetHeight + 8}px`;
}).observe(header);

startSettings();
startChat();
startPictures();
startInfill();
select(tabs.find((tab) => viewOf(tab) === sessionStorage.getItem("denoised.tab")) ?? tabs[0]);
byId("message").focus();
setInterval(watch, WATCH_MS);
document.addEventListener("visibilitychange", watch);
