// The White cells tab: the differential, the gallery with its type buttons, and the inspector.
import { createButton, createDot, createElement, navigateTo, renderIfChanged, showToast, subscribe } from "../dom.js";
import { showAddFilesDialog } from "../intake.js";
import { showClassDialog } from "../lab/classes.js";
import { getColour, getJson, workspace } from "../server.js";
import { formatCount, formatLabel, formatNumber, formatPercent } from "../format.js";
import { markWhiteCellInfected } from "./assessment.js";
import { CellBuckets } from "./buckets.js";
import { showEvidenceDialog } from "./checklist.js";
import { showCloseupDialog } from "./closeup.js";
import { showPhoneDialog } from "./consultation.js";
import { createButtonGroup } from "./controls.js";
import {
  acceptAttributes,
  confirmTypes,
  getCellLabel,
  isPossibleBlast,
  listReportCellIds,
  mayBeBlast,
  needsDecision,
  retypeCells,
  toggleReportCell,
} from "./corrections.js";
import { createDifferentialPanel } from "./differential.js";
import { Gallery } from "./gallery.js";
import { CellGroups, createGroupCommands } from "./groups.js";
import { GALLERY_SHORTCUTS } from "./help.js";
import { createCellImage } from "./images.js";
import { Inspector } from "./inspector.js";
import { showTypeDialog } from "./types.js";

const TILE_PX = 116;
const MIN_CELLS_FOR_GROUPS = 20; // a smaller film opens by type
// The names of these groups contain a space, so they cannot collide with a type's name.
const LOW_CONFIDENCE_GROUP = "less sure";
const POSSIBLE_BLAST_GROUP = "possible blast";
const SHORTCUTS = [
  ...GALLERY_SHORTCUTS,
  ["A type's key", "Type the selected cells; each key is on its button"],
  ["Enter", "Confirm the type shown"],
  ["Shift and a type's key", "Type the whole group under the cursor"],
  ["Shift+Enter", "Give that group its suggested type"],
  ["/", "Split the group, or pull the selected cells out of it"],
  ["G", "Show the cells by group or by type"],
  ["=", "Choose from all types and subtypes"],
  ["J", "Next cell not yet seen or decided"],
  ["T, C", "Edit the subtype and attributes; confirm all attributes"],
  ["V, O", "Most similar cells; outlines on and off"],
  ["H", "Put the cell on the report, or take it off"],
  [";", "Pin the selected cells to a finding"],
  ["Y", "This is an infected red cell"],
];

function getGroupName(film, cell) {
  if (isPossibleBlast(cell)) return POSSIBLE_BLAST_GROUP;
  if (cell.reviewed || cell.cell_type === "blast" || cell.cell_type === "unidentified") return cell.cell_type;
  return cell.confidence < film.catalog.low_confidence_below ? LOW_CONFIDENCE_GROUP : cell.cell_type;
}

/** Possible blasts are in descending order of probability, and each type in ascending order of confidence. */
const getReviewRank = (cell) => (isPossibleBlast(cell) ? -cell.blast_probability : (cell.confidence ?? 0));

function groupByType(film, typeBuckets) {
  const groups = typeBuckets.update(film.listUniqueCells());
  const firstNames = [POSSIBLE_BLAST_GROUP, "blast", "unidentified", LOW_CONFIDENCE_GROUP];
  const names = new Set([...firstNames, ...film.about.choices.cell_type, ...groups.keys()]);
  return [...names]
    .filter((name) => groups.has(name))
    .map((name) => ({
      name: film.getLabel(name),
      colour: getColour(name === POSSIBLE_BLAST_GROUP ? "blast" : name),
      items: groups.get(name),
    }));
}

function groupByQuestionState(film) {
  const groups = Map.groupBy(film.listUniqueCells(), (cell) => film.listOpenQuestions(cell).length > 0);
  return [
    { name: "To label", items: groups.get(true) },
    { name: "Labelled", items: groups.get(false) },
  ].filter((group) => group.items);
}

/** With `isMixedGroup`, blasts get a badge, since no heading identifies them. */
function describeCell(film, cell, isMixedGroup) {
  const isUnidentified = cell.cell_type === "unidentified";
  const hasConfidence = !cell.reviewed && !isUnidentified && cell.confidence !== null;
  const isSuggested = !cell.reviewed && cell.suggestion && cell.suggestion !== cell.cell_type;
  const suggestion = isSuggested && `${film.getShortLabel(cell.suggestion)}?`;
  const label = (isUnidentified && suggestion) || film.getShortLabel(cell.subtype || cell.cell_type);
  const isBlast = cell.cell_type === "blast";
  const warning = isBlast ? isMixedGroup && "Blast" : (isPossibleBlast(cell) || mayBeBlast(cell)) && "Possible blast";
  const note = listReportCellIds(film).includes(cell.id) ? "On report" : !isUnidentified && suggestion;
  const badge = cell.unsaved ? "Not saved" : warning || note || "";
  return {
    caption: hasConfidence ? `${label} ${formatPercent(cell.confidence)}` : label,
    badge,
    isCritical: Boolean(warning),
  };
}

function createQueueBanner(film, cell) {
  const remainingCount = film.listUniqueCells().filter((other) => film.listOpenQuestions(other).length).length;
  if (!remainingCount) {
    return createElement(
      "p.strip.done",
      "The queue is done. Run bloodfilm annotate again to learn from these answers.",
    );
  }
  const describeField = (name) => (name === "cell_type" ? "its type" : formatLabel(name).toLowerCase());
  const questions = cell ? film.listOpenQuestions(cell).map(describeField) : [];
  const text = questions.length ? `Asked of this cell: ${questions.join(", ")}.` : "This cell is done.";
  return createElement("p.strip", createElement("b", `${formatCount(remainingCount, "cell")} left.`), text);
}

function createEmptyState(film) {
  if (film.run?.active) return createElement("p", "Cells appear here as they are found.");
  if (film.about.images.length) return createElement("p", "No white cell was found.");
  const buttons = [
    createButton("Add photos or videos", () => showAddFilesDialog(film), { kind: "primary" }),
    createButton("Count live from a camera", () => navigateTo(film.buildHash("live"))),
    workspace.account && createButton("Use a phone", () => showPhoneDialog(film)),
  ];
  return [createElement("h2", "This specimen has no photos yet"), createElement("div.actions", buttons)];
}

export function createWhiteTab(film, signal, initialId) {
  const isQueue = () => Object.keys(film.about.questions).length > 0;
  const banner = createElement("div", { id: "question" });
  const emptyState = createElement("div.empty");
  const typeBar = createButtonGroup("div.type-bar", { id: "types", "aria-label": "Types" });
  const typeBuckets = new CellBuckets((cell) => getGroupName(film, cell), getReviewRank);
  let similarIds = null;
  let renderedView = "";

  /** Groups change while cells arrive, so they are not the default until the analysis has finished. */
  function getView() {
    if (isQueue() || film.isSealed) return "types";
    const canGroup = film.listUniqueCells().length >= MIN_CELLS_FOR_GROUPS && !film.run?.active;
    return film.whiteView || (canGroup ? "groups" : "types");
  }

  function listGroups() {
    if (!similarIds && getView() === "groups") return CellGroups.forFilm(film).list();
    if (!similarIds) return isQueue() ? groupByQuestionState(film) : groupByType(film, typeBuckets);
    const items = similarIds.map((id) => film.getItem(id)).filter(Boolean);
    const blastCount = items.filter(isPossibleBlast).length;
    const warning = blastCount ? `, with ${formatCount(blastCount, "possible blast")}` : "";
    return [{ name: "Most similar", items, note: `${formatNumber(items.length)}${warning} · Esc to go back` }];
  }

  function onCursor() {
    const { current, targets } = gallery.selection;
    film.cursorIds.white = current?.id;
    inspector.show(current, targets.length);
    if (isQueue()) banner.replaceChildren(createQueueBanner(film, current));
  }

  const showCloseup = () => showCloseupDialog(film, gallery, (cell) => getCellLabel(film, cell));
  const source = {
    label: "White cells",
    tilePx: TILE_PX,
    listGroups,
    onCursor,
    onOpen: showCloseup,
    createImage: (cell, onload) => createCellImage(film, cell, onload),
    createActions: (group) => group.key && groupCommands.createButtons(group),
    describe: (cell, group) =>
      describeCell(film, cell, Boolean(similarIds) || isQueue() || (Boolean(group.key) && group.types[0] !== "blast")),
    hasSeen: (id) => film.hasSeen({ id }),
    onSeen: (id) => film.markSeen(id),
  };
  const gallery = new Gallery(source, signal);
  const groupCommands = createGroupCommands(film, gallery);

  function editSelection(edit) {
    film.checkEditable();
    film.whiteView = getView();
    gallery.editSelection(edit, (cells) => cells.find((cell) => film.listOpenQuestions(film.getItem(cell.id)).length));
  }

  const retypeSelection = (type, subtype = undefined) =>
    editSelection((cells) => retypeCells(film, cells, type, { subtype }));
  const bindToGroup = (action) => () => {
    film.checkEditable();
    if (gallery.currentGroup?.key) return action(gallery.currentGroup);
    showToast(getView() === "groups" ? "The cursor is not in an undecided group." : "Press G to show the groups.");
  };
  const bindToCurrent = (action) => () => gallery.selection.current && action(gallery.selection.current);

  function setSimilarIds(ids) {
    similarIds = ids;
    gallery.moveTo(gallery.selection.cursor, { clear: true });
    gallery.updateLayout();
    gallery.moveTo(gallery.selection.cursor);
  }

  async function toggleSimilar(cell) {
    setSimilarIds(similarIds ? null : await getJson("list_similar_cells", { specimen: film.id, cell_id: cell.id }));
  }

  function showAllCells() {
    if (similarIds) setSimilarIds(null);
    gallery.node.focus();
  }

  function toggleView() {
    film.whiteView = getView() === "groups" ? "types" : "groups";
    setSimilarIds(null);
    render();
  }

  function chooseType() {
    film.checkEditable();
    const { length } = gallery.selection.targets;
    if (length) showTypeDialog(film, `Type of ${formatCount(length, "cell")}`, retypeSelection);
  }

  function moveToUnreviewed() {
    showAllCells();
    const predicates = [(cell) => !film.hasSeen(cell), needsDecision, mayBeBlast];
    const hasMoved = predicates.some((predicate) => gallery.moveToMatch(predicate));
    if (!hasMoved) showToast("Every white cell has been seen and decided.");
  }

  function moveToType(type) {
    showAllCells();
    if (gallery.moveToMatch((cell) => getGroupName(film, cell) === type)) return;
    gallery.moveToMatch((cell) => cell.cell_type === type || cell.subtype === type);
  }

  const commands = {
    showCloseup,
    confirmTypes: () => editSelection((cells) => confirmTypes(film, cells)),
    showField: bindToCurrent((cell) => navigateTo(film.buildHash("fields", cell.id))),
    toggleReportCell: bindToCurrent((cell) => toggleReportCell(film, cell)),
    toggleSimilar: bindToCurrent(toggleSimilar),
    toggleOutlines: () => document.body.classList.toggle("outlined"),
    pinEvidence: () => showEvidenceDialog(film, gallery.selection.targets, "white_cell"),
    markInfected: bindToCurrent((cell) => markWhiteCellInfected(film, cell)),
    acceptAttributes: () => inspector.isLoaded && editSelection((cells) => acceptAttributes(film, cells)),
  };
  const inspector = new Inspector(film, gallery.selection, commands, signal);

  function getKeyAction(event) {
    if (event.ctrlKey || event.metaKey) return gallery.getKeyAction(event);
    const type = film.catalog.white.choices.find(({ shortcut }) => shortcut === event.key.toUpperCase());
    // Shift may still be held from selecting a range, and some keyboard layouts need it for a digit.
    const isGroupKey = event.shiftKey && !gallery.selection.ids.size && !/\d/.test(event.key) && getView() === "groups";
    if (type && isGroupKey) {
      return bindToGroup((group) => groupCommands.typeGroup(group, type.name));
    }
    if (type) return () => retypeSelection(type.name);
    const actions = {
      enter: isGroupKey ? bindToGroup(groupCommands.acceptSuggestion) : commands.confirmTypes,
      "/": bindToGroup(groupCommands.splitGroup),
      "=": chooseType,
      g: toggleView,
      d: showCloseup,
      f: commands.showField,
      h: commands.toggleReportCell,
      v: commands.toggleSimilar,
      o: commands.toggleOutlines,
      y: commands.markInfected,
      ";": commands.pinEvidence,
      j: moveToUnreviewed,
      c: commands.acceptAttributes,
      t: () => inspector.focus(),
      escape: () => gallery.clearSelection() || showAllCells(),
    };
    return gallery.getKeyAction(event) ?? actions[event.key.toLowerCase()];
  }

  function createTypeButton({ name, label, shortcut }) {
    const content = [
      createDot(getColour(name)),
      createElement("span", name === "dropped" ? "Drop" : film.getShortLabel(name)),
    ];
    const options = { shortcut: shortcut || null, "data-type": name, title: label, disabled: film.isSealed };
    return createButton(content, () => retypeSelection(name), options);
  }

  function render() {
    const disabled = film.isSealed;
    const view = getView();
    const viewLabel = createElement("span", view === "groups" ? "By type" : "By group");
    if (renderedView && view !== renderedView) gallery.updateLayout();
    renderedView = view;
    renderIfChanged(typeBar, [film.catalog.white.choices, disabled, view], () => [
      film.catalog.white.choices.map(createTypeButton),
      createButton(createElement("span", "Confirm"), commands.confirmTypes, {
        shortcut: "Enter",
        kind: "confirm",
        disabled,
      }),
      createButton(createElement("span", "Subtypes…"), chooseType, { shortcut: "=", disabled }),
      createButton(viewLabel, toggleView, { shortcut: "G", "data-key": "view", disabled: disabled || isQueue() }),
      createButton(createElement("span", "Add a class…"), () => showClassDialog(film), { kind: "quiet", disabled }),
    ]);
    emptyState.hidden = film.cells.length > 0;
    gallery.node.hidden = !emptyState.hidden;
    renderIfChanged(emptyState, [film.run?.active, film.about.images.length], () => createEmptyState(film));
  }

  function start() {
    const cursorId = initialId || film.cursorIds.white;
    subscribe(film, ["about", "items"], signal, render);
    subscribe(film, ["items"], signal, () => gallery.updateLayout());
    film.addEventListener("undone", ({ detail }) => gallery.moveToId(detail), { signal });
    if (cursorId === "next") moveToUnreviewed();
    else gallery.moveToId(cursorId);
    gallery.node.focus();
  }

  const centre = createElement("div.centre", banner, gallery.node, emptyState, typeBar);
  const differential = createDifferentialPanel(film, signal, { moveToType, moveToUnreviewed });
  return {
    node: createElement("div.panes", differential, centre, inspector.node),
    start,
    getKeyAction,
    shortcuts: SHORTCUTS,
  };
}
