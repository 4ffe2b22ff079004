// Joins the conversations, the server and the views. The address's fragment names the conversation on show.

import { getModel } from "./api.js";
import * as conversations from "./conversation.js";
import { byId, download, setText } from "./dom.js";
import * as format from "./format.js";
import { blankReply, generate, repeatCold } from "./reply.js";
import * as store from "./store.js";
import { openActivity } from "./views/activity.js";
import { openComposer } from "./views/composer.js";
import { openKeyDialog } from "./views/key.js";
import { describeEnding } from "./views/messages.js";
import { announce, clearNotices, notify } from "./views/notices.js";
import { verdictOf } from "./views/proof.js";
import { openSettings } from "./views/settings.js";
import { openSidebar } from "./views/sidebar.js";
import { openThread } from "./views/thread.js";

const SAVE_MILLISECONDS = 5000; // between saves of a growing reply

// By a conversation's id: {kind, conversation, message, controller, nDone, ended}. A run goes on while
// another conversation is on show.
const runs = new Map();
let current = conversations.create();
let model = null;

const settings = openSettings();
const keyDialog = openKeyDialog(connect);
const sidebar = openSidebar({ remove });
const composer = openComposer({ send: (draft) => send(draft, current.leaf), stop });
const thread = openThread({ send, regenerate: (reply) => answer(reply.parent), repeat, choose });

// ---- Showing ----

function showContext() {
  const last = conversations.pathTo(current, current.leaf).findLast((message) => message.tokens?.length);
  const nUsed = last ? last.nPrompt + last.tokens.length : 0;
  setText(byId("context"), model ? `${format.count(nUsed)} / ${format.tokens(model.max_model_len)}` : "");
}

function show() {
  const isNew = current.messages.length === 0;
  thread.show(current, runs.get(current.id));
  composer.setBusy(runs.has(current.id));
  showContext();
  document.title = isNew ? "idem" : `${current.title} – idem`;
  byId("title").disabled = byId("download").hidden = isNew;
}

function showCurrent(conversation) {
  current = conversation;
  byId("title").value = current.title;
  show();
  thread.setFollowing(true);
  showList();
}

let isFrameDue = false;

function showProgress() {
  if (isFrameDue) return;
  isFrameDue = true;
  requestAnimationFrame(() => {
    isFrameDue = false;
    if (runs.has(current.id)) thread.showProgress(current, runs.get(current.id));
    showContext();
  });
}

async function showList() {
  sidebar.show(await store.list().catch(() => []), current.id);
}

// ---- Keeping conversations ----

function save(conversation, changedMessages = []) {
  return store.save(conversation, changedMessages).then(showList, (error) => {
    notify(`This browser did not save the chat (${error?.message}). Download it to keep it.`);
  });
}

async function navigate() {
  const id = location.hash.slice(1);
  const found = runs.get(id)?.conversation ?? (id ? await store.load(id).catch(() => null) : null);
  if (id !== location.hash.slice(1)) return;
  showCurrent(found ?? conversations.create());
  composer.focus();
}

async function remove(id) {
  runs.get(id)?.controller.abort();
  await runs.get(id)?.ended;
  const removed = await store.load(id);
  await store.remove(id);
  if (id === current.id) location.hash = "";
  showList();
  if (removed) notify(`Deleted “${removed.title}”.`, { label: "Undo", run: () => save(removed) });
}

function choose(message) {
  thread.setFollowing(false);
  conversations.choose(current, message);
  show();
  save(current);
}

function rename({ target }) {
  current.title = target.value = target.value.trim() || current.title;
  show();
  save(current);
}

function downloadCurrent() {
  const last = conversations.pathTo(current, current.leaf).at(-1);
  const messages = conversations.history(current, current.leaf, last.system);
  download(`${current.title}.json`, `${JSON.stringify({ messages }, null, 2)}\n`);
}

// ---- Running ----

async function connect() {
  try {
    model = await getModel();
  } catch (error) {
    if (error.status === 401) keyDialog.askAfterRefusal();
    else notify(`No model: ${error.message}.`, { label: "Try again", run: connect });
    return;
  }
  byId("model").textContent = model.id;
  byId("welcome-model").textContent = model.id.split("/").at(-1);
  settings.showModel(model);
  showContext();
}

// `work` takes the run and the messages before the reply, and gives the status of the server's refusal, if
// any.
function startRun(kind, reply, work) {
  const conversation = current;
  const run = { kind, conversation, message: reply, controller: new AbortController(), nDone: 0 };
  const saver = setInterval(() => save(conversation, [reply]), SAVE_MILLISECONDS);
  runs.set(conversation.id, run);
  run.ended = work(run, conversations.history(conversation, reply.parent, reply.system)).then((status) => {
    clearInterval(saver);
    runs.delete(conversation.id);
    show();
    if (status === 401) keyDialog.askAfterRefusal();
    return save(conversation, [reply]);
  });
  show();
}

function answer(parent) {
  const reply = conversations.add(current, parent, blankReply(settings.read()));
  clearNotices();
  save(current, [reply]);
  startRun("reply", reply, async (run, messages) => {
    await generate(reply, messages, run.controller.signal, showProgress);
    announce(describeEnding(reply) || "The reply is complete.");
    if (reply.fingerprint && reply.fingerprint !== model?.system_fingerprint) connect();
    return reply.errorStatus;
  });
  thread.setFollowing(true);
  composer.focus();
}

function send(draft, parent) {
  const message = conversations.add(current, parent, { role: "user", ...draft });
  byId("title").value = current.title;
  history.replaceState(null, "", `#${current.id}`);
  save(current, [message]);
  answer(message.id);
}

function repeat(reply) {
  thread.setFollowing(reply.id === current.leaf);
  startRun("cold", reply, async (run, messages) => {
    const proof = await repeatCold(reply, messages, run.controller.signal, (nDone) => {
      run.nDone = nDone;
      showProgress();
    });
    if (proof) reply.proof = proof;
    if (proof) announce(verdictOf(proof)[1]);
    return proof?.errorStatus;
  });
}

function stop() {
  runs.get(current.id)?.controller.abort();
}

// ---- Starting ----

function onKey(event) {
  if (event.isComposing || document.querySelector(":modal") || event.target.closest(".editor")) return;
  if (event.key === "Escape") stop();
  if (event.key.toLowerCase() === "o" && event.shiftKey && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    location.hash = "";
  }
}

document.addEventListener("keydown", onKey, { capture: true });
window.addEventListener("hashchange", navigate);
window.addEventListener("focus", showList);
byId("title").addEventListener("change", rename);
byId("download").addEventListener("click", downloadCurrent);
openActivity();
navigate();
connect();
