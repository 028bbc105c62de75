import { byId, element } from "./dom.js";
import { onSubmit, settings } from "./forms.js";
import { Reply } from "./reply.js";

const form = byId("chat-form");
const message = byId("message");
let history = [];

function responseFormat() {
  const text = byId("schema").value.trim();
  if (!text) return {};
  const json_schema = { name: "reply", schema: JSON.parse(text) };
  return { response_format: { type: "json_schema", json_schema } };
}

async function send(signal) {
  const [chat, asked] = [history, { role: "user", content: message.value }];
  byId("welcome").hidden = true;
  byId("turns").append(element("p", "said text", asked.content));
  const reply = new Reply(byId("turns"));
  let format;
  try {
    format = responseFormat();
  } catch (error) {
    byId("schema-box").open = true;
    return reply.tell(`Not sent: the schema is not JSON. ${error.message}`, true);
  }
  message.value = "";
  scrollTo(0, document.documentElement.scrollHeight);
  const body = { messages: [...chat, asked], ...settings(), ...format };
  const content = await reply.run("v1/chat/completions", body, signal);
  if (content !== null) chat.push(asked, { role: "assistant", content });
  else if (!signal.aborted) message.value ||= asked.content; // so that it can be sent again
}

export function startChat() {
  onSubmit(form, send);
  message.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  for (const suggestion of byId("suggestions").children) {
    suggestion.onclick = () => {
      message.value = suggestion.textContent;
      message.focus();
      form.requestSubmit();
    };
  }
  byId("new-chat").onclick = () => {
    form.elements.stop.click();
    history = [];
    byId("turns").replaceChildren();
    byId("welcome").hidden = false;
    message.focus();
  };
}
