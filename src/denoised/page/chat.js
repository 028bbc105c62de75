import { byId, element } from "./dom.js";
import { onSingleClick, onSubmit } from "./forms.js";
import { pictures, setPictures, thumbnail } from "./pictures.js";
import { Reply } from "./reply.js";
import { responseFormat, settings } from "./settings.js";

const form = byId("chat-form");
const message = byId("message");
let history = [];

/** The model gets the conversation that is on the screen. A turn that it does not get says so. */
async function send(signal) {
  const chat = history;
  const text = message.value;
  const urls = pictures();
  if (!text.trim() && !urls.length) return;
  const parts = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const asked = { role: "user", content: urls.length ? parts : text };
  const turn = element("div", "turn", element("p", "said text", ...urls.map(thumbnail), text));
  byId("welcome").hidden = true;
  byId("turns").append(turn);
  message.value = "";
  setPictures([]);
  const reply = new Reply(turn);
  const body = () => ({ messages: [...chat, asked], ...settings(), ...responseFormat() });
  const content = await reply.run("v1/chat/completions", body, signal);
  if (content === null) {
    turn.classList.add("left-out");
    reply.note("This turn is left out of the conversation, so the model will not see it.");
    // So that it can be sent again.
    message.value ||= text;
    if (!pictures().length) setPictures(urls);
  } else if (content) {
    chat.push(asked, { role: "assistant", content });
  } else {
    chat.push(asked);
    const reason = reply.hasThought ? "It ended while it was still thinking" : "There is no answer";
    reply.note(`${reason}, so the model will see only your message.`);
  }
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
  onSingleClick(byId("new-chat"), () => {
    form.elements.stop.click();
    history = [];
    setPictures([]);
    byId("turns").replaceChildren();
    byId("welcome").hidden = false;
    message.focus();
  });
}
