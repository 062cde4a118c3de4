// The upload queue, which keeps running across screens. The server records each file's name before its transfer
// starts, so an interrupted upload leaves a list of missing files.
import { showFormDialog } from "./dialogs.js";
import { createButton, createElement } from "./dom.js";
import { findCommonDirectory } from "./picking.js";
import { postJson, putFile, workspace } from "./server.js";
import { formatCount, formatNumber } from "./format.js";

/** @typedef {import("./picking.js").Pick} Pick */
/**
 * @typedef {object} Transfer
 * @property {number} sent Files that were attempted, including the failed ones.
 * @property {number} total
 * @property {{name: string, cause: string}[]} failed
 * @property {boolean} active
 * @property {AbortController} controller
 */

const CONCURRENT_UPLOADS = 2;
const MAX_NAMES_IN_STRIP = 6;

/** Dispatches "change" whenever a transfer changes. */
export const uploadEvents = new EventTarget();
/** @type {Map<string, Transfer>} By specimen ID. */
export const transfers = new Map();
let queue = Promise.resolve();

const notifyChange = () => uploadEvents.dispatchEvent(new Event("change"));

/** Returns why the server would reject `file` for its size, or "". */
function checkFileSize(file) {
  const maxBytes = workspace.limits.file_bytes;
  if (file.size > maxBytes) return `the file is over the limit of ${formatNumber(maxBytes / 2 ** 30)} GB`;
  return file.size ? "" : "the file is empty: copy it again";
}

async function uploadFile(specimenId, transfer, { path, file }) {
  const { signal } = transfer.controller;
  const query = { specimen: specimenId, name: path };
  const cause =
    checkFileSize(file) ||
    (await putFile("upload_file", query, file, signal).then(
      () => "",
      (error) => error.message,
    ));
  if (cause && !signal.aborted) transfer.failed.push({ name: path, cause });
  transfer.sent += 1;
  notifyChange();
}

async function runTransfer(specimenId, transfer, pending) {
  const { signal } = transfer.controller;
  async function runWorker() {
    while (pending.length && !signal.aborted) await uploadFile(specimenId, transfer, pending.shift());
  }
  await Promise.all(Array.from({ length: CONCURRENT_UPLOADS }, runWorker));
  // If this request fails, the film screen offers to analyse the files that arrived.
  if (!signal.aborted) await postJson("start_analysis", { specimen: specimenId }).catch(() => {});
  transfer.active &&= transfer.sent < transfer.total;
  notifyChange();
}

/**
 * Makes the paths relative to their common directory. These are the names by which the server knows the files.
 * @param {Pick[]} picks
 * @returns {Pick[]}
 */
export function stripCommonDirectory(picks) {
  const { length } = findCommonDirectory(picks.map((pick) => pick.path));
  return picks.map(({ path, file }) => ({ path: path.slice(length), file }));
}

/**
 * Queues files whose names the server has already recorded.
 * @param {string} specimenId
 * @param {Pick[]} picks
 */
export function enqueueFiles(specimenId, picks) {
  if (!transfers.get(specimenId)?.active) {
    transfers.set(specimenId, { sent: 0, total: 0, failed: [], active: true, controller: new AbortController() });
  }
  const transfer = transfers.get(specimenId);
  transfer.total += picks.length;
  queue = queue.then(() => runTransfer(specimenId, transfer, [...picks]));
  notifyChange();
}

/**
 * Announces files for an existing specimen, and queues them.
 * @param {string} specimenId
 * @param {Pick[]} picks
 */
export async function uploadFiles(specimenId, picks) {
  const files = stripCommonDirectory(picks);
  await postJson("announce_files", { specimen: specimenId, names: files.map((pick) => pick.path) });
  enqueueFiles(specimenId, files);
}

/** Stops a specimen's upload and analysis. Unsent files stay recorded as missing. */
export async function cancelTransfer(specimenId) {
  const transfer = transfers.get(specimenId);
  if (transfer) transfer.active = false;
  transfer?.controller.abort();
  notifyChange();
  await postJson("cancel_analysis", { specimen: specimenId });
}

/**
 * Returns the warning on announced files that have not arrived, or null if there are none or this tab is sending them.
 * @param {() => unknown} addFiles Opens the dialog that adds files to `film`.
 */
export function createMissingFilesWarning(film, addFiles) {
  const names = film.run?.missing ?? [];
  if (!names.length || transfers.get(film.id)?.active) return null;
  const summary = `${formatCount(names.length, "file has", "files have")} not arrived`;
  const overflowCount = names.length - MAX_NAMES_IN_STRIP;

  async function dismissFiles() {
    await postJson("dismiss_missing_files", { specimen: film.id, names });
    const transfer = transfers.get(film.id);
    if (transfer) transfer.failed = transfer.failed.filter((failure) => !names.includes(failure.name));
    await film.sync();
  }
  function confirmDismissal() {
    const text = createElement(
      "p",
      "The film of ",
      createElement("b", film.patient),
      " will be reported without these:",
    );
    const list = createElement(
      "ul.file-names",
      { tabindex: 0 },
      names.map((name) => createElement("li", name)),
    );
    return showFormDialog(summary, [text, list], "Go on without them", dismissFiles);
  }

  return createElement(
    "p.strip.warning",
    { id: "missing-files" },
    createElement(
      "span",
      createElement("b", `${summary}, so the film cannot be signed: `),
      names.slice(0, MAX_NAMES_IN_STRIP).join(", "),
      overflowCount > 0 && ` and ${formatNumber(overflowCount)} more`,
    ),
    createButton("Add them…", addFiles),
    createButton("Clear…", confirmDismissal),
  );
}

addEventListener("beforeunload", (event) => {
  if ([...transfers.values()].some((transfer) => transfer.active)) event.preventDefault();
});
