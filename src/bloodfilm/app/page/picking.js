// File selection by drag and drop or by the system's file picker, and grouping of the selected files by directory.
import { createButton, createElement, runAction } from "./dom.js";

/** @typedef {{path: string, file: File}} Pick A selected file. `path` is relative, with forward slashes. */

export const SHEET_TYPES = ".csv,.tsv,.txt,.xlsx";

const isHidden = (path) => path.split("/").some((part) => /^(\.|__MACOSX$|thumbs\.db$|desktop\.ini$)/i.test(part));
const comparePaths = (a, b) => a.path.localeCompare(b.path, "en", { numeric: true });
const filterVisible = (picks) => picks.filter((pick) => !isHidden(pick.path)).sort(comparePaths);

/** Returns the directory of `path` with its trailing slash, or "" if it has none. */
export const getDirectory = (path) => path.slice(0, path.lastIndexOf("/") + 1);

/** @returns {Promise<Pick[]>} The files of a `FileSystemEntry`, recursively. */
async function readEntry(entry) {
  if (entry.isFile) return [{ path: entry.fullPath.slice(1), file: await new Promise(entry.file.bind(entry)) }];
  const reader = entry.createReader();
  const picks = [];
  for (let children; (children = await new Promise(reader.readEntries.bind(reader))).length;) {
    for (const child of children) picks.push(...(await readEntry(child)));
  }
  return picks;
}

/** @param {DataTransfer} transfer */
async function readDrop(transfer) {
  const entries = [...transfer.items].map((item) => item.webkitGetAsEntry());
  if (!entries.every(Boolean)) return [...transfer.files].map((file) => ({ path: file.name, file }));
  return (await Promise.all(entries.map(readEntry))).flat();
}

/**
 * Makes `node` a drop target, and returns it.
 * @param {(picks: Pick[]) => unknown} onPicks
 */
export function acceptDrops(node, onPicks) {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  node.addEventListener("dragover", (event) => node.classList.toggle("dropping", hasFiles(event)));
  node.addEventListener("dragleave", () => node.classList.remove("dropping"));
  node.addEventListener("drop", (event) => {
    node.classList.remove("dropping");
    if (hasFiles(event)) runAction(async () => onPicks(filterVisible(await readDrop(event.dataTransfer))));
  });
  return node;
}

/**
 * Creates a button that opens the system's file picker, and its hidden input.
 * @param {string} label
 * @param {object} inputAttributes
 * @param {(picks: Pick[]) => unknown} onPicks
 */
export function createPickButton(label, inputAttributes, onPicks, buttonOptions = {}) {
  function handleChange() {
    const picks = filterVisible([...input.files].map((file) => ({ path: file.webkitRelativePath || file.name, file })));
    input.value = "";
    if (picks.length) runAction(() => onPicks(picks));
  }
  const input = createElement("input", { type: "file", hidden: true, onchange: handleChange, ...inputAttributes });
  return [createButton(label, () => input.click(), buttonOptions), input];
}

/** @param {(picks: Pick[]) => unknown} onPicks */
export const createPickButtons = (onPicks) => [
  createPickButton("Choose files", { multiple: true, "data-picks": "files" }, onPicks),
  createPickButton("Choose a folder", { webkitdirectory: true, "data-picks": "folder" }, onPicks),
];

/**
 * Returns `picks` followed by `additions`. A file that is selected twice is kept once. A different file with the path
 * of an earlier one gets a numeric suffix, since cameras reuse names.
 * @param {Pick[]} picks
 * @param {Pick[]} additions
 */
export function appendPicks(picks, additions) {
  const getFileKey = (file) => [file.name, file.size, file.lastModified].join("/");
  const filesByPath = new Map(picks.map(({ path, file }) => [path, file]));
  for (const { path, file } of additions) {
    let candidate = path;
    const isTaken = () => filesByPath.has(candidate) && getFileKey(filesByPath.get(candidate)) !== getFileKey(file);
    for (let suffix = 2; isTaken(); suffix++) candidate = path.replace(/(\.[^./]*)?$/, ` (${suffix})$1`);
    filesByPath.set(candidate, file);
  }
  return [...filesByPath].map(([path, file]) => ({ path, file }));
}

/** Returns the deepest directory that contains all of `paths`, with its trailing slash, or "". */
export function findCommonDirectory(paths) {
  let directory = getDirectory(paths[0] ?? "");
  while (!paths.every((path) => path.startsWith(directory))) directory = getDirectory(directory.slice(0, -1));
  return directory;
}

/**
 * Groups picks by the directory that contains them. A slide's data directory belongs to the slide's group, and a
 * directory that contains only documents is no group.
 * @param {Pick[]} picks
 * @returns {Map<string, Pick[]>}
 */
export function groupByDirectory(picks) {
  const slides = picks.filter((pick) => /\.(mrxs|vsi)$/i.test(pick.path));
  const dataDirectories = slides.map((pick) =>
    pick.path.replace(/([^/]*)\.mrxs$/i, "$1/").replace(/([^/]*)\.vsi$/i, "_$1_/"),
  );
  const findSlide = (pick) => slides[dataDirectories.findIndex((directory) => pick.path.startsWith(directory))];
  const groups = Map.groupBy(picks, (pick) => getDirectory((findSlide(pick) ?? pick).path));
  const isDocument = (pick) => /\.(csv|tsv|xlsx|txt|pdf)$/i.test(pick.path);
  return new Map([...groups].filter(([, members]) => groups.size === 1 || !members.every(isDocument)));
}
