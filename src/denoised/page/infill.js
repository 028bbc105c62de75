import { call } from "./api.js";
import { byId } from "./dom.js";
import { keepOverReloads, onSubmit } from "./forms.js";
import { Reply } from "./reply.js";
import { settings } from "./settings.js";

async function opening(signal) {
  const content = byId("instruction").value;
  if (!content) return "";
  const body = { messages: [{ role: "user", content }], reasoning_effort: "none" };
  return (await (await call("apply-template", body, signal)).json()).prompt;
}

async function fill(signal) {
  const [before, suffix] = [byId("before").value, byId("after").value];
  byId("filled").replaceChildren();
  const body = async () => {
    const { reasoning_effort, ...fields } = settings();
    return { prompt: (await opening(signal)) + before, suffix, ...fields };
  };
  await new Reply(byId("filled"), before, suffix).run("v1/fim/completions", body, signal);
}

export function startInfill() {
  for (const id of ["instruction", "before", "after"]) keepOverReloads(byId(id), id);
  onSubmit(byId("infill-form"), fill);
}
