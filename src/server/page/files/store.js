// Conversations in the browser's IndexedDB. Each message is a record of its own, so that two tabs that add to
// one conversation make two branches, and neither overwrites the other.

const VERSION = 1;

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function open() {
  const request = indexedDB.open("idem", VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("conversations", { keyPath: "id" });
    request.result.createObjectStore("messages", { keyPath: ["conversation", "id"] });
  };
  return result(request);
}

let database;

// Gives the result of the request that `work` returns, once the transaction has been committed.
async function transact(mode, work) {
  database ??= open();
  const transaction = (await database).transaction(["conversations", "messages"], mode);
  const request = work(transaction.objectStore("conversations"), transaction.objectStore("messages"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request?.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

// An array sorts after every string.
const messagesOf = (id) => IDBKeyRange.bound([id], [id, []]);

// The newest first, without their messages.
export async function list() {
  const all = await transact("readonly", (conversations) => conversations.getAll());
  return all.sort((a, b) => b.updated - a.updated);
}

// Gives null if there is no such conversation.
export async function load(id) {
  const head = await transact("readonly", (conversations) => conversations.get(id));
  const all = await transact("readonly", (_, messages) => messages.getAll(messagesOf(id)));
  return head ? { ...head, messages: all.sort((a, b) => a.created - b.created) } : null;
}

// A conversation that is not there, as when another tab has deleted it, is saved whole.
export function save({ messages: all, ...head }, changed) {
  return transact("readwrite", (conversations, messages) => {
    conversations.count(head.id).onsuccess = ({ target }) => {
      conversations.put(head);
      for (const message of target.result ? changed : all) messages.put(message);
    };
  });
}

export function remove(id) {
  return transact("readwrite", (conversations, messages) => {
    conversations.delete(id);
    messages.delete(messagesOf(id));
  });
}
