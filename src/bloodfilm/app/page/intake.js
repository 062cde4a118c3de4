// The dialogs that create specimens and add files to one.
import { createDetailsFields, readDetails } from "./details.js";
import { closeDialogs, showFormDialog } from "./dialogs.js";
import { createButton, createElement, navigateTo, setChildren } from "./dom.js";
import { acceptDrops, appendPicks, createPickButtons, findCommonDirectory, groupByDirectory } from "./picking.js";
import { ApiError, postJson } from "./server.js";
import { enqueueFiles, stripCommonDirectory, uploadFiles } from "./uploads.js";
import { formatCount, formatSentence } from "./format.js";

/** @typedef {import("./picking.js").Pick} Pick */
/** @typedef {{name: string, picks: Pick[]}} Group The files of one future specimen. */

const MAX_LISTED_NAMES = 6;

const trimSlash = (directory) => directory.replace(/\/$/, "");

/** @param {string[]} names */
function formatNames(names) {
  const listed = names.slice(0, MAX_LISTED_NAMES).map((name) => trimSlash(name) || "loose files");
  return listed.join(", ") + (names.length > MAX_LISTED_NAMES ? ", …" : "");
}

/**
 * Creates a drop zone in which each drop or selection adds to the earlier ones.
 * @param {Pick[]} initialPicks
 * @param {(picks: Pick[]) => void} onChange Receives all selected files, also once initially.
 */
function createFileSelector(initialPicks, onChange, hint = "") {
  const status = createElement("p", { role: "status" });
  const clearButton = createButton("Clear the files", () => setPicks([]), { kind: "quiet" });
  let picks = [];

  function setPicks(newPicks) {
    picks = newPicks;
    const megabytes = picks.reduce((sum, pick) => sum + pick.file.size, 0) / 1e6;
    const summary = `${formatCount(picks.length, "file")}, ${megabytes.toFixed(1)} MB`;
    setChildren(status, picks.length ? createElement("b", summary) : "Drop photos, videos or a folder here");
    clearButton.hidden = !picks.length;
    onChange(picks);
  }
  const addPicks = (additions) => setPicks(appendPicks(picks, additions));

  addPicks(initialPicks);
  const actions = createElement("div.actions", createPickButtons(addPicks), clearButton);
  return acceptDrops(createElement("div.drop-zone", status, actions, hint && createElement("small", hint)), addPicks);
}

/**
 * Lists the ways to divide files into specimens: "together" in one; by "top"-level directory; or by "each" directory.
 * A way that gives the same result as another is omitted.
 * @param {Pick[]} picks
 * @returns {{together: Group[], top?: Group[], each?: Group[]}}
 */
function listGroupings(picks) {
  const directories = [...groupByDirectory(picks)];
  const root = findCommonDirectory(directories.map(([directory]) => directory));
  const together = [{ name: trimSlash(root), picks }];
  if (directories.length < 2) return { together };
  // Names keep the whole path below the root, since Smith/100x and Jones/100x differ only in its first part.
  const createGroup = ([directory, members]) => ({
    name: trimSlash(directory.slice(root.length) || root),
    picks: members,
  });
  const each = directories.map(createGroup);
  const trees = Map.groupBy(directories, ([directory]) => root + directory.slice(root.length).replace(/\/.*/s, "/"));
  const top = [...trees].map(([directory, tree]) => createGroup([directory, tree.flatMap(([, members]) => members)]));
  return top.length < each.length ? { together, top, each } : { together, each };
}

/**
 * Returns the grouping to preselect, or "" if the user must choose.
 * @param {ReturnType<typeof listGroupings>} groupings
 */
function suggestGrouping({ together: [all], top, each }, hasDetails) {
  const rootGroup = all.name && each.find((group) => group.name === all.name);
  // Sub-directories of the directory with most of the photos, such as retakes, are the typed patient's too.
  if (hasDetails) return rootGroup && rootGroup.picks.length * 2 >= all.picks.length ? "together" : "";
  return rootGroup || top ? "" : "each";
}

/** @param {ReturnType<typeof listGroupings>} groupings */
function createGroupingOptions({ top, each }) {
  const listNames = (groups) => formatNames(groups.map((group) => group.name));
  const createOption = (value, text) =>
    createElement(
      "label.check",
      createElement("input", { type: "radio", name: "grouping", value, required: true }),
      text,
    );
  return [
    createElement("legend", `These files are in ${each.length} folders: ${listNames(each)}`),
    createOption("together", "They are all of one patient's film."),
    top && createOption("top", `Each of these is a specimen, with its sub-folders: ${listNames(top)}.`),
    createOption("each", "Each folder is a specimen of its own. Add details afterwards, or from a sheet."),
  ];
}

/**
 * Asks for a patient's details and files, and creates one specimen, or one for each directory.
 * @param {Pick[]} initialPicks
 * @param {string} notice Shown above the form.
 */
export function showNewSpecimenDialog(initialPicks = [], notice = "") {
  const idempotencyKey = crypto.randomUUID();
  const detailsFields = createDetailsFields();
  const groupingOptions = createElement("fieldset.stack.close");
  const conflictNotice = createElement("div.stack.close");
  let groupings;
  let isGroupingChosen = false;

  function updateGrouping() {
    const options = [...groupingOptions.elements];
    if (groupings.each && !isGroupingChosen) {
      const hasDetails = [...detailsFields.querySelectorAll("input")].some((input) => input.value);
      const suggestion = suggestGrouping(groupings, hasDetails);
      for (const option of options) option.checked = option.value === suggestion;
    }
    detailsFields.disabled = options.some((option) => option.checked && option.value !== "together");
  }

  function handlePicks(picks) {
    groupings = listGroupings(picks);
    isGroupingChosen = false;
    setChildren(groupingOptions, groupings.each && createGroupingOptions(groupings));
    updateGrouping();
  }

  function showConflicts(conflicts) {
    const checkbox = createElement("input", { type: "checkbox", name: "accept_conflicts" });
    setChildren(
      conflictNotice,
      conflicts.map((text) => createElement("p.notice.warning", formatSentence(text))),
      createElement("label.check", checkbox, "I have checked, and the details above are right."),
    );
  }

  async function submit({ grouping = "together", accept_conflicts = "", ...values }) {
    const groups = groupings[grouping].map(({ name, picks }) => ({ name, picks: stripCommonDirectory(picks) }));
    const { ids, conflicts } = await postJson("create_specimens", {
      specimens: groups.map(({ name, picks }) => ({ name, files: picks.map((pick) => pick.path) })),
      details: grouping === "together" ? readDetails(values) : {},
      accept_conflicts: Boolean(accept_conflicts),
      idempotency_key: idempotencyKey,
    });
    if (conflicts.length) {
      showConflicts(conflicts);
      conflictNotice.scrollIntoView({ block: "center" });
      throw new ApiError("These details conflict with another specimen's.");
    }
    groups.forEach(({ picks }, index) => picks.length && enqueueFiles(ids[index], picks));
    navigateTo(grouping === "together" ? `#/film/${ids[0]}` : "#/");
  }

  groupingOptions.addEventListener("change", () => {
    isGroupingChosen = true;
    updateGrouping();
  });
  detailsFields.addEventListener("input", () => {
    setChildren(conflictNotice);
    updateGrouping();
  });
  const selector = createFileSelector(initialPicks, handlePicks, "Or leave this empty, and count live from a camera.");
  const content = [
    notice && createElement("p.notice", notice),
    selector,
    groupingOptions,
    detailsFields,
    conflictNotice,
  ];
  return showFormDialog("New specimen", content, "Start", submit, "dialog.wide");
}

/**
 * Adds files to a film once the user confirms the patient. For a signed film, starts a new specimen instead.
 * @param {Pick[]} initialPicks
 */
export function showAddFilesDialog(film, initialPicks = []) {
  if (film.about.status === "signed") {
    const notice = `The film of ${film.patient} is signed, so these photos start a new specimen. To add them to that film, cancel and open an amendment first.`;
    return showNewSpecimenDialog(initialPicks, notice);
  }
  const question = createElement("div.stack.close");
  let picks;

  function handlePicks(newPicks) {
    picks = newPicks;
    const directories = [...groupByDirectory(picks).keys()];
    const subject = picks.length > 1 ? `Are these ${formatCount(picks.length, "file")}` : "Is this file";
    setChildren(
      question,
      picks.length > 0 && createElement("p", `${subject} of the film of `, createElement("b", film.patient), "?"),
      directories.length > 1 &&
        createElement("p.notice.warning", `They come from ${directories.length} folders: ${formatNames(directories)}`),
      picks.length > 0 &&
        createElement("div.actions", createButton("No, another patient or sample…", startNewSpecimen)),
    );
  }

  function startNewSpecimen() {
    closeDialogs();
    return showNewSpecimenDialog(picks);
  }

  function submit() {
    if (!picks.length) throw new ApiError("Choose some files first.");
    return uploadFiles(film.id, picks);
  }

  const selector = createFileSelector(initialPicks, handlePicks);
  return showFormDialog(`Add to the film of ${film.patient}`, [selector, question], "Add them", submit);
}
