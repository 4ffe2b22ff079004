// Files in a message. An attachment is {name, text}, or {name, image} with a data URL.

import { checkPart } from "./api.js";

const MAX_MIB = 8;

const imagePart = (url) => ({ type: "image_url", image_url: { url } });

// Only the server knows whether its model sees images, so it is asked before one is attached.
async function readImage(file) {
  const image = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
  await checkPart(imagePart(image)).catch((error) => {
    throw error.status === 400 ? new Error("the server does not take this image", { cause: error }) : error;
  });
  return { name: file.name, image };
}

// Gives null for bytes that are not text.
function decode(bytes) {
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.subarray(0, 2)] ?? "utf-8";
  try {
    const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
    return text.includes("\0") ? null : text;
  } catch {
    return null;
  }
}

// Fails with a reason that can follow the file's name.
export async function readAttachment(file) {
  if (file.size > MAX_MIB << 20) throw new Error(`it is larger than ${MAX_MIB} MiB`);
  if (file.type.startsWith("image/") && file.type !== "image/svg+xml") return readImage(file);
  if (file.type === "application/pdf") throw new Error("a PDF cannot be read; save its text as a text file");
  const text = decode(new Uint8Array(await file.arrayBuffer()));
  if (text === null) throw new Error("it is not text in UTF-8 or UTF-16");
  return { name: file.name, text: text.replace(/\r\n?/g, "\n") };
}

// The fence is longer than any in the file, so that the file cannot close it.
function quote({ name, text }) {
  const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `File: ${name}\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}

// The `content` of a user's message in a request: the files, and then what was typed.
export function contentOf({ content, attachments }) {
  const images = attachments.filter((file) => file.image).map((file) => imagePart(file.image));
  const texts = attachments.filter((file) => !file.image).map(quote);
  const text = [...texts, content].filter(Boolean).join("\n\n");
  return images.length ? [...images, { type: "text", text }] : text;
}
