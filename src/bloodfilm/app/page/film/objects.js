// The tabs for red cells, platelets and parasite suspects: a summary, a gallery, and decision buttons.
import { createButton, createElement, navigateTo, renderIfChanged, runAction, subscribe } from "../dom.js";
import { formatCount, formatLabel, formatNumber, formatPercent, joinParts } from "../format.js";
import { listEntries, showEvidenceDialog } from "./checklist.js";
import { showCloseupDialog } from "./closeup.js";
import { createButtonGroup } from "./controls.js";
import { excludeItems } from "./corrections.js";
import { createParasiteSummary, createPlateletSummary, createRedCellSummary } from "./findings.js";
import { Gallery } from "./gallery.js";
import { GALLERY_SHORTCUTS } from "./help.js";
import { createObjectImage } from "./images.js";

const PARASITE_GROUPS = [
  ["suspected", "To confirm or reject"],
  ["confirmed", "Confirmed"],
  ["", "Next likeliest"],
  ["rejected", "Rejected"],
];
const NOT_ASSESSED_MESSAGE =
  "Red cells, platelets and parasites are assessed in photos of whole fields. This specimen has none yet.";
const INFECTED_CHOICE = { name: "confirmed", shortcut: "Y", label: "Infected", topic: "parasite" };
const SHORTCUTS = [
  ...GALLERY_SHORTCUTS,
  ["A button's key", "Decide the selected cells"],
  [";", "Pin the selected cells to a finding"],
];

/**
 * @typedef {object} TabDefinition
 * @property {string} name
 * @property {string} label
 * @property {number} tilePx
 * @property {string} lineage
 * @property {{name: string, label: string, shortcut: string, topic: string}[]} choices
 * @property {(objects: any[]) => boolean} hasMore Whether the server has objects for this tab beyond `objects`.
 * @property {(objects: any[]) => {name: string, items: any[]}[]} groupObjects
 * @property {(object: any) => {caption: string, isCritical?: boolean}} describe
 * @property {(film: any, moveToFinding: Function) => any} createSummary
 * @property {string} emptyMessage
 */

/** Returns the part of a tab's definition that the red cells and the platelets share. `name` is the catalog's key. */
function defineFindingTab(film, name) {
  function groupObjects(objects) {
    const groups = Map.groupBy(objects, (object) => object.finding);
    return film.catalog[name].groups.map((finding) => {
      const items = groups.get(finding) ?? [];
      const total = film.objectTotals[finding] ?? 0;
      const note = total > items.length ? `${formatNumber(items.length)} shown, of ${formatNumber(total)}` : undefined;
      return { name: film.getLabel(finding), items, note };
    });
  }
  function describe({ finding, reviewed, confidence, parasite }) {
    if (parasite === "confirmed") return { caption: "Infected", isCritical: true };
    return { caption: reviewed ? film.getLabel(finding) : `${film.getLabel(finding)} ${formatPercent(confidence)}` };
  }
  return {
    name,
    tilePx: 112,
    choices: [...film.catalog[name].choices.map((choice) => ({ ...choice, topic: "object" })), INFECTED_CHOICE],
    hasMore: (objects) => groupObjects(objects).some((group) => group.note),
    groupObjects,
    describe,
  };
}

function groupByParasiteState(film, objects) {
  const nextIds = new Set(film.nextLikeliestIds);
  const ranked = objects
    .filter((object) => object.parasite || nextIds.has(object.id))
    .sort((a, b) => b.parasite_probability - a.parasite_probability);
  return PARASITE_GROUPS.map(([state, name]) => ({
    name,
    items: ranked.filter((object) => object.parasite === state),
  }));
}

/** A bulk edit skips confirmed parasites, objects that the reviewer took out of the count, and unseen suspects. */
function excludeProtectedObjects(film, objects, value) {
  const isUnseenSuspect = (object) => object.parasite === "suspected" && !film.seenObjectIds.has(object.id);
  const rules = [
    { noun: "unseen parasite suspect", matches: (object) => value === "rejected" && isUnseenSuspect(object) },
    { noun: "confirmed parasite", matches: (object) => object.parasite === "confirmed" && value !== "confirmed" },
    { noun: "artefact", matches: (object) => object.reviewed && object.finding === "artefact" && value !== "artefact" },
  ];
  return objects.length > 1 ? excludeItems(objects, rules, "look at each, and decide it on its own.") : objects;
}

/** @param {TabDefinition} definition */
function createObjectsTab(film, signal, initialId, definition) {
  const summary = createElement("section.side.wide", { "aria-label": "Summary", tabindex: 0 });
  const details = createElement("div.stack.close");
  const emptyState = createElement("div.empty");
  const showCloseup = () => showCloseupDialog(film, gallery, (object) => definition.describe(object).caption);
  const showField = () =>
    gallery.selection.current && navigateTo(film.buildHash("fields", gallery.selection.current.id));

  const pinSelection = () => showEvidenceDialog(film, gallery.selection.targets, definition.lineage);
  const moreButton = createButton("Show more", () => film.loadMoreObjects(), { kind: "quiet" });

  function createDetails(object, selectedCount) {
    const selectionNote = selectedCount > 1 && createElement("small", `${selectedCount} selected`);
    const buttons = [
      createButton("Larger", showCloseup, { shortcut: "D" }),
      createButton("Field", showField, { shortcut: "F" }),
      createButton("Evidence", pinSelection, { shortcut: ";" }),
    ];
    return [
      createElement("div.portrait", { onclick: showCloseup }, createObjectImage(film, object)),
      createElement("h2", definition.describe(object).caption, selectionNote),
      createElement("p.soft", joinParts(film.getImage(object.image)?.name, object.reviewed && "typed by the reviewer")),
      createElement("div.tool-grid", buttons),
    ];
  }

  function onCursor() {
    const { current, targets } = gallery.selection;
    film.cursorIds[definition.name] = current?.id;
    renderIfChanged(details, [current, targets.length], () => current && createDetails(current, targets.length));
  }

  const source = {
    label: definition.label,
    tilePx: definition.tilePx,
    onCursor,
    onOpen: showCloseup,
    listGroups: () =>
      definition
        .groupObjects(film.objects.map((object) => film.applyPatch(object)))
        .filter((group) => group.items.length),
    createImage: (object, onload) => createObjectImage(film, object, onload),
    describe: (object) => ({ ...definition.describe(object), badge: object.unsaved ? "Not saved" : "" }),
    hasSeen: (id) => definition.name !== "parasites" || film.seenObjectIds.has(id),
    onSeen: (id) => film.seenObjectIds.add(id),
  };
  const gallery = new Gallery(source, signal);

  function recordDecision({ name: value, label, topic }) {
    film.checkEditable();
    gallery.editSelection((objects) => {
      const targets = excludeProtectedObjects(film, objects, value).map((object) => object.id);
      if (!targets.length) return;
      const patch = topic === "parasite" ? { parasite: value } : { finding: value, reviewed: true };
      const patches = Object.fromEntries(targets.map((id) => [id, patch]));
      const body = { topic, targets, value };
      film.edit("record_decisions", body, `${label} (${formatCount(targets.length, "cell")})`, patches);
    });
  }

  function resetSelection() {
    gallery.clearSelection();
    gallery.node.focus();
  }

  function getKeyAction(event) {
    if (event.ctrlKey || event.metaKey) return gallery.getKeyAction(event);
    const choice = definition.choices.find(({ shortcut }) => shortcut === event.key.toUpperCase());
    if (choice) return () => recordDecision(choice);
    return (
      gallery.getKeyAction(event) ??
      { d: showCloseup, f: showField, ";": pinSelection, escape: resetSelection }[event.key.toLowerCase()]
    );
  }

  const moveToFinding = (finding) =>
    gallery.moveToMatch((object) => object.finding === finding) && gallery.node.focus();

  function render() {
    const { red, details: patientDetails } = film.about.report;
    renderIfChanged(
      summary,
      [
        red,
        patientDetails.rbc,
        patientDetails.hb,
        listEntries(film),
        film.objectTotals,
        film.isSealed,
        film.rejectedEdits.length,
      ],
      () => (red ? definition.createSummary(film, moveToFinding) : createElement("h2", definition.label)),
    );
    for (const button of buttons) button.disabled = film.isSealed;
    moreButton.hidden = !definition.hasMore(film.objects);
    gallery.updateLayout();
    emptyState.hidden = gallery.selection.items.length > 0;
    gallery.node.hidden = !emptyState.hidden;
    const message = film.hasObjects ? (red ? definition.emptyMessage : NOT_ASSESSED_MESSAGE) : "Opening…";
    renderIfChanged(emptyState, message, () => createElement("p", message));
  }

  function start() {
    const cursorId = initialId || film.cursorIds[definition.name];
    subscribe(film, ["items", "about"], signal, render);
    film.addEventListener("undone", ({ detail }) => gallery.moveToId(detail), { signal });
    runAction(async () => {
      await film.loadObjects();
      gallery.moveToId(cursorId);
      gallery.node.focus();
    });
  }

  const buttons = definition.choices.map((choice) =>
    createButton(createElement("span", choice.label), () => recordDecision(choice), {
      shortcut: choice.shortcut || null,
    }),
  );
  const buttonBar = createButtonGroup("div.type-bar", { "aria-label": "Decisions" }, buttons, moreButton);
  const inspector = createElement("section.side.inspector", { "aria-label": "This cell", tabindex: 0 }, details);
  const node = createElement(
    "div.panes",
    summary,
    createElement("div.centre", gallery.node, emptyState, buttonBar),
    inspector,
  );
  return { node, start, getKeyAction, shortcuts: SHORTCUTS };
}

export const createRedCellTab = (film, signal, initialId) =>
  createObjectsTab(film, signal, initialId, {
    ...defineFindingTab(film, "red"),
    label: "Red cells",
    lineage: "red_cell",
    createSummary: createRedCellSummary,
    emptyMessage: "No red cell was found.",
  });

export const createPlateletTab = (film, signal, initialId) =>
  createObjectsTab(film, signal, initialId, {
    ...defineFindingTab(film, "platelets"),
    label: "Platelets",
    lineage: "platelet",
    createSummary: createPlateletSummary,
    emptyMessage: "No platelet was found.",
  });

export const createParasiteTab = (film, signal, initialId) =>
  createObjectsTab(film, signal, initialId, {
    name: "parasites",
    label: "Parasite suspects",
    tilePx: 128,
    lineage: "red_cell",
    choices: [
      { ...INFECTED_CHOICE, label: "A parasite" },
      { name: "rejected", shortcut: "N", label: "Not a parasite", topic: "parasite" },
    ],
    hasMore() {
      const { examined = 0, suspects = 0, confirmed = 0, rejected = 0 } = film.about.report.red?.parasites ?? {};
      return examined > suspects + confirmed + rejected + film.nextLikeliestIds.length;
    },
    groupObjects: (objects) => groupByParasiteState(film, objects),
    describe: ({ parasite, parasite_probability }) => ({
      caption: ["confirmed", "rejected"].includes(parasite)
        ? formatLabel(parasite)
        : `${parasite ? "Suspect " : ""}${formatPercent(parasite_probability)}`,
      isCritical: parasite === "confirmed",
    }),
    createSummary: createParasiteSummary,
    emptyMessage: "No red cell is suspected. A thin film cannot exclude malaria.",
  });
