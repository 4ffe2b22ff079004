// The server's routes. Paths are relative, so a proxy may serve the page under a prefix.

import { inTab, onDevice } from "./preferences.js";

export class ServerError extends Error {
  // The status is 0 if the server did not answer.
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export const getKey = () => inTab.get("key") ?? onDevice.get("key") ?? "";
export const isKeyRemembered = () => Boolean(onDevice.get("key"));

export function setKey(key, remember) {
  inTab.set("key", key);
  onDevice.set("key", remember ? key : null);
}

async function request(path, body, signal) {
  // Authorization is left to a proxy that asks for a password.
  const headers = getKey() ? { "X-Api-Key": getKey() } : {};
  if (body) headers["Content-Type"] = "application/json";
  const options = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
  const response = await fetch(path, options).catch(() => {
    throw new ServerError("the server cannot be reached");
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw new ServerError(
    answer?.error?.message ?? `the server answered with ${response.status}`,
    response.status,
  );
}

export async function getModel() {
  const response = await request("v1/models");
  return (await response.json()).data[0];
}

// Those without labels, by their names less "idem_".
export async function getMetrics() {
  const response = await request("metrics", undefined, AbortSignal.timeout(5000));
  const lines = (await response.text()).matchAll(/^idem_(\w+) (\S+)$/gm);
  return Object.fromEntries([...lines].map(([, name, value]) => [name, Number(value)]));
}

// Fails with the server's reason unless it takes this part in a message. Nothing is run.
export async function checkPart(part) {
  await request("v1/chat/completions/render", { messages: [{ role: "user", content: [part] }] });
}

// Yields the chunks of a chat completion.
export async function* streamChat(body, signal) {
  const response = await request("v1/chat/completions", { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ServerError("the connection closed before the reply was complete");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ServerError(chunk.error.message, 500);
      yield chunk;
    }
  }
}
