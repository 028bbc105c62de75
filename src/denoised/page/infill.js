import { call, inPlainWords } from "./api.js";
import { byId } from "./dom.js";
import { onSubmit, settings } from "./forms.js";
import { Reply } from "./reply.js";

async function opening(signal) {
  const content = byId("instruction").value;
  if (!content) return "";
  const body = { messages: [{ role: "user", content }], reasoning_effort: "none" };
  return (await (await call("apply-template", body, signal)).json()).prompt;
}

async function fill(signal) {
  const [before, suffix] = [byId("before").value, byId("after").value];
  byId("filled").replaceChildren();
  const reply = new Reply(byId("filled"), before, suffix);
  const { reasoning_effort, ...fields } = settings();
  try {
    const prompt = (await opening(signal)) + before;
    await reply.run("v1/fim/completions", { prompt, suffix, ...fields }, signal);
  } catch (error) {
    reply.tell(signal.aborted ? "Stopped." : inPlainWords(error), !signal.aborted);
  }
}

export const startInfill = () => onSubmit(byId("infill-form"), fill);
