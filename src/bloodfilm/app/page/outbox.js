// The queue of unsent edits. It is kept in localStorage and shared by all tabs of a workspace, so that it survives a
// stopped server, a reload and a closed tab. Edits are sent one at a time, in the order in which they were made.
// Two tabs may send the same edit: the server applies each idempotency key once.
import { sleep } from "./dom.js";
import { postJson, workspace } from "./server.js";

/**
 * @typedef {object} Edit
 * @property {string} route
 * @property {Record<string, any>} body
 * @property {string} [label] Describes the edit to the user. Absent for requests that are not edits by the user.
 * @property {string} [patient]
 * @property {Record<string, object>} [patches] The optimistic changes, by item id.
 * @property {string} [key] The storage key. Keys sort in the order of creation.
 * @property {string} [rejection] The server's reason for refusing the edit.
 */

const RETRY_DELAY_MS = 700;
const STALL_TIMEOUT_MS = 4000;
const TAKEOVER_DELAY_MS = 1000; // how long another tab gets to send an edit itself
const STALL_MESSAGE = "bloodfilm is not answering. If this lasts, stop it and start it again.";

export const outbox = new EventTarget(); // dispatches "change", and "settled" with the edit as its detail
/** @type {Map<string, Edit>} Pending edits, and rejected ones until the user dismisses them. */
const editsByKey = new Map();
const settledKeys = new Set();
let blockingReason = "";
let isSending = false;
let lastTimestamp = 0;

// Each account has its own queue, so that an edit is never sent under the next person's name.
const getKeyPrefix = () =>
  `bloodfilm ${workspace.id}${workspace.account ? `/${workspace.account.username}` : ""} edit `;
const notifyChange = () => outbox.dispatchEvent(new Event("change"));
const listEdits = () => [...editsByKey.values()].sort((a, b) => (a.key < b.key ? -1 : 1));

export const getBlockingReason = () => blockingReason;
export const listPendingRequests = () => listEdits().filter((edit) => !edit.rejection);
export const listUnsavedEdits = () => listPendingRequests().filter((edit) => edit.label);
export const listRejectedEdits = () => listEdits().filter((edit) => edit.rejection);

function setBlockingReason(reason) {
  blockingReason = reason;
  notifyChange();
}

/** Writes an edit to storage, or removes it if `edit` is null. */
function persistEdit(key, edit) {
  try {
    if (edit) localStorage.setItem(key, JSON.stringify(edit));
    else localStorage.removeItem(key);
  } catch {
    // If storage is full or disabled, the edit is still sent from memory, and leaving the page asks for confirmation.
  }
}

/** Updates this tab's copy of an edit, or removes it if `edit` is null. */
function updateEdit(key, edit) {
  const previous = editsByKey.get(key);
  if (edit) editsByKey.set(key, edit);
  else editsByKey.delete(key);
  if (previous && !previous.rejection && (!edit || edit.rejection)) {
    blockingReason = "";
    settledKeys.add(key);
    outbox.dispatchEvent(new CustomEvent("settled", { detail: edit ?? previous }));
  }
  notifyChange();
}

function saveEdit(key, edit) {
  persistEdit(key, edit);
  updateEdit(key, edit);
}

async function sendEdit(edit) {
  const stallTimer = setTimeout(setBlockingReason, STALL_TIMEOUT_MS, STALL_MESSAGE);
  const error = await postJson(edit.route, edit.body).then(
    () => null,
    (reason) => reason,
  );
  clearTimeout(stallTimer);
  if (settledKeys.has(edit.key)) return setBlockingReason(""); // another tab has delivered it
  if (error?.retryable) {
    setBlockingReason(error.message);
    await sleep(RETRY_DELAY_MS);
  } else {
    saveEdit(edit.key, error && edit.label ? { ...edit, rejection: error.message } : null);
  }
}

async function sendPendingRequests() {
  if (isSending) return;
  isSending = true;
  try {
    for (let edit; (edit = listPendingRequests()[0]);) await sendEdit(edit);
  } finally {
    isSending = false;
  }
}

function loadStoredEdits() {
  for (const key of Object.keys(localStorage)) {
    if (!key.startsWith(getKeyPrefix()) || editsByKey.has(key) || settledKeys.has(key)) continue;
    updateEdit(key, JSON.parse(localStorage.getItem(key)));
  }
}

/** @param {Edit} edit */
export function enqueueEdit(edit) {
  // The order must not depend on the clock, which can be set back while edits are pending.
  const queuedTimestamp = Number(listEdits().at(-1)?.key.split(" ").at(-2) ?? 0);
  lastTimestamp = Math.max(Date.now(), lastTimestamp + 1, queuedTimestamp + 1);
  const key = `${getKeyPrefix()}${lastTimestamp} ${crypto.randomUUID()}`;
  saveEdit(key, { ...edit, key });
  sendPendingRequests();
}

export const dismissEdit = (edit) => saveEdit(edit.key, null);

/** Starts sending the edits that earlier pages and other tabs left in storage. */
export function resumeOutbox() {
  loadStoredEdits();
  sendPendingRequests();
}

/** Resolves to true when the server has answered every edit of every tab, or to false as soon as one is blocked. */
export async function flushOutbox() {
  resumeOutbox();
  while (listPendingRequests().length && !blockingReason) {
    await new Promise((resolve) => outbox.addEventListener("change", resolve, { once: true }));
  }
  return !listPendingRequests().length;
}

addEventListener("storage", ({ key, oldValue, newValue }) => {
  if (!key?.startsWith(getKeyPrefix())) return;
  // A creation event can arrive after this tab has already loaded the edit from storage and settled it.
  if (oldValue === null && settledKeys.has(key)) return;
  updateEdit(key, JSON.parse(newValue));
  setTimeout(sendPendingRequests, TAKEOVER_DELAY_MS);
});
addEventListener("beforeunload", (event) => listUnsavedEdits().length && event.preventDefault());
