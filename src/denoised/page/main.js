// The tabs, the key, and the watch on the server.

import { call, events, hasKey, inPlainWords, setKey } from "./api.js";
import { startChat } from "./chat.js";
import { byId } from "./dom.js";
import { startInfill } from "./infill.js";
import { sampleThroughput, showMemory } from "./status.js";

const WATCH_MS = 2000;
const tabs = [...document.querySelectorAll("[role=tab]")];
let watching = false;

function select(chosen) {
  for (const tab of tabs) {
    tab.ariaSelected = tab === chosen;
    tab.tabIndex = tab === chosen ? 0 : -1;
    byId(tab.getAttribute("aria-controls")).hidden = tab !== chosen;
  }
  byId("settings").hidden = !byId("status").hidden;
  watch();
}

function notice(text) {
  if (byId("notice").textContent !== text) byId("notice").textContent = text;
  byId("notice").hidden = !text;
}

async function watch() {
  if (watching || document.hidden || !byId("key-form").hidden) return;
  watching = true;
  try {
    await call("health");
    byId("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    await sampleThroughput();
    if (!byId("status").hidden) await showMemory();
    notice("");
  } catch (error) {
    notice(error.status === 401 ? "" : inPlainWords(error));
  } finally {
    watching = false;
  }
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

events.addEventListener("key-needed", () => {
  byId("key-reason").textContent = hasKey()
    ? "The server refused that API key. Enter another."
    : "This server needs an API key. It is kept until you close this tab.";
  byId("key-form").hidden = false;
  byId("key").focus();
});

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  event.target.reset();
  event.target.hidden = true;
  byId("message").focus();
  watch();
};

startChat();
startInfill();
select(tabs[0]);
byId("message").focus();
setInterval(watch, WATCH_MS);
