// A conversation is a tree of messages: an edit or another reply adds a branch, and nothing is overwritten.
// `messages` is in order of creation, and `leaf` is the id of the last message on show.

import { contentOf } from "./attachments.js";

const TITLE_CHARACTERS = 60;

export const randomId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export const create = () => ({ id: randomId(), title: "", updated: Date.now(), leaf: null, messages: [] });

function titleOf({ content, attachments }) {
  const characters = [...(content.trim() || attachments[0].name).replace(/\s+/g, " ")];
  return characters.slice(0, TITLE_CHARACTERS).join("") + (characters.length > TITLE_CHARACTERS ? "…" : "");
}

// `parent` is an id, or null for a first message.
export function add(conversation, parent, fields) {
  conversation.updated = Math.max(Date.now(), conversation.updated + 1);
  const message = {
    ...fields,
    id: randomId(),
    conversation: conversation.id,
    parent,
    created: conversation.updated,
  };
  if (conversation.messages.length === 0) conversation.title = titleOf(message);
  conversation.messages.push(message);
  conversation.leaf = message.id;
  return message;
}

// From the first message to this one.
export function pathTo(conversation, id) {
  const messages = new Map(conversation.messages.map((message) => [message.id, message]));
  const path = [];
  for (let message = messages.get(id); message; message = messages.get(message.parent)) path.push(message);
  return path.reverse();
}

export const childrenOf = (conversation, id) =>
  conversation.messages.filter((message) => message.parent === id);

// Puts this message on show, and after it the newest branch at each fork.
export function choose(conversation, message) {
  for (let next = message; next; next = childrenOf(conversation, next.id).at(-1)) conversation.leaf = next.id;
}

function toProtocol(message) {
  if (message.role === "user") return { role: "user", content: contentOf(message) };
  const reasoning = message.reasoning ? { reasoning_content: message.reasoning } : {};
  return { role: "assistant", content: message.content, ...reasoning };
}

// The `messages` of a request, up to this id. Replies that never began are left out.
export function history(conversation, id, system) {
  const said = pathTo(conversation, id).filter((message) => message.role === "user" || message.tokens.length);
  return [...(system ? [{ role: "system", content: system }] : []), ...said.map(toProtocol)];
}
