// Pictures that are pasted, dropped or chosen, until they are sent with a message.

import { byId, element, setText } from "./dom.js";

const KINDS = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const NO_VISION = "This model reads text only. To read pictures, it must be served with --mmproj.";
let urls = [];

export function thumbnail(url) {
  const image = element("img", "picture");
  image.src = url;
  image.alt = "A picture that you added";
  return image;
}

export function setPictures(chosen) {
  urls = chosen;
  const buttons = urls.map((url, index) => {
    const button = element("button", "", thumbnail(url), " Remove");
    button.type = "button";
    button.onclick = () => {
      setPictures(urls.filter((_, other) => other !== index));
      byId("message").focus();
    };
    return button;
  });
  byId("pictures").replaceChildren(...buttons);
  byId("message").required = !urls.length;
}

export const pictures = () => urls;

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function add(files) {
  if (byId("add-picture").hidden) return setText("picture-note", NO_VISION);
  setText("picture-note", "");
  for (const file of files) {
    const url = KINDS.includes(file.type) && (await asDataUrl(file).catch(() => null));
    if (url) setPictures([...urls, url]);
    else setText("picture-note", `${file.name} cannot be read as a PNG, JPEG, WebP or GIF picture.`);
  }
}

export function startPictures() {
  const chooser = byId("picture-file");
  chooser.accept = KINDS.join();
  chooser.onchange = () => add([...chooser.files]).then(() => (chooser.value = ""));
  byId("add-picture").onclick = () => chooser.click();
  byId("message").onpaste = (event) => {
    const { files, types } = event.clipboardData;
    // A word processor copies a picture of its text too.
    if (!files.length || types.includes("text/plain")) return;
    event.preventDefault();
    add([...files]);
  };
  // Anywhere on the page, as the browser would otherwise leave it to show the file.
  document.ondragover = (event) => void (event.dataTransfer.types.includes("Files") && event.preventDefault());
  document.ondrop = (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    byId("chat-tab").click();
    add([...event.dataTransfer.files]);
  };
}
