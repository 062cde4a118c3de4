// The Findings tab: the checklist of all three cell lines, with the cells that are pinned as evidence.
import { showFormDialog } from "../dialogs.js";
import { createButton, createElement, createField, renderIfChanged, showToast, subscribe } from "../dom.js";
import { formatCount, formatLabel, formatNumber } from "../format.js";
import { buildUrl } from "../server.js";

export const LINEAGE_LABELS = { white_cell: "White cells", red_cell: "Red cells", platelet: "Platelets" };
export const NO_GRADE = "none";
const SHORTCUTS = [
  ["Tab, Arrows", "Move among the findings and their grades"],
  ["Enter, Space", "Give the grade, or take it back"],
];

/** Lists the report's checklist, with each unsaved grade applied. */
export const listEntries = (film) =>
  film.about.report.checklist.map((entry) => ({
    ...entry,
    reviewed: film.applyPatch({ id: `grade ${entry.finding}`, value: entry.reviewed }).value,
  }));

export function setGrades(film, entries, value) {
  const mapById = (getValue) =>
    Object.fromEntries(entries.map((entry) => [`grade ${entry.finding}`, { value: getValue(entry) }]));
  const body = { topic: "grade", targets: entries.map((entry) => entry.finding), value };
  const label = `the grade of ${entries.length > 1 ? `${entries.length} findings` : entries[0].label}`;
  const previous = mapById((entry) => entry.reviewed);
  const patches = mapById(() => value);
  film.edit("record_decisions", body, label, patches, { previous });
}

/** Opens a dialog that pins `items` to a finding. The findings of `lineage` come first. */
export function showEvidenceDialog(film, items, lineage) {
  film.checkEditable();
  if (!items.length) return undefined;
  const entriesByLineage = Map.groupBy(film.about.report.checklist, (entry) => entry.lineage);
  const groups = [...new Set([lineage, ...entriesByLineage.keys()])].map((name) =>
    createElement(
      "optgroup",
      { label: LINEAGE_LABELS[name] },
      (entriesByLineage.get(name) ?? []).map(
        ({ finding, label }) => new Option(label, finding, finding === items[0].finding),
      ),
    ),
  );
  async function submit({ finding }) {
    await film.editNow("set_evidence", { finding, item_ids: items.map((item) => item.id), is_pinned: true });
    const { label, reviewed, suggested } = listEntries(film).find((entry) => entry.finding === finding);
    const isGraded = ![NO_GRADE, ""].includes(reviewed || suggested);
    showToast(`Pinned to ${label}.${isGraded ? "" : " Give it a grade under Findings."}`);
  }
  const field = createField("Finding", createElement("select", { name: "finding", autofocus: true }, groups));
  return showFormDialog(`Pin ${formatCount(items.length, "cell")} as evidence`, field, "Pin", submit);
}

function createEvidence(film, { finding, label, evidence }) {
  const buttons = evidence.map((id, index) => {
    const isObject = id.includes(".");
    const src = isObject
      ? buildUrl("get_object_image", { specimen: film.id, object_id: id })
      : buildUrl("get_crop", { cell_id: id });
    const unpin = () => film.editNow("set_evidence", { finding, item_ids: [id], is_pinned: false });
    const image = createElement("img", { src, alt: `Unpin cell ${index + 1} from ${label}` });
    return createButton(image, unpin, { title: "Unpin", disabled: film.isSealed });
  });
  return buttons.length > 0 && createElement("div.evidence", buttons);
}

function createEntryRow(film, entry) {
  const { finding, label, reviewed, suggested, count, assessed } = entry;
  const grade = reviewed || suggested;
  const buttons = film.catalog.grades.map((value) =>
    createButton(formatLabel(value), () => setGrades(film, [entry], value === reviewed ? "" : value), {
      kind: reviewed ? value : `${value} suggested`,
      "aria-pressed": String(value === grade),
      "data-key": `${finding} ${value}`,
      tabindex: value === (grade || NO_GRADE) ? 0 : -1,
      disabled: film.isSealed,
    }),
  );
  const measurement = count !== null && (assessed ? `${formatNumber(count)} of ${formatNumber(assessed)}` : `${count}`);
  return createElement(
    "div.finding",
    { role: "group", "aria-label": label, "data-finding": finding },
    createElement("p", label, " ", count > 0 && createElement("small", measurement)),
    createElement("div.grades", buttons),
    createEvidence(film, entry),
  );
}

function createLineageSection(film, lineage, entries) {
  const ungraded = entries.filter((entry) => !entry.reviewed && !entry.suggested && !entry.evidence.length);
  const button = createButton("None of the rest", () => setGrades(film, ungraded, NO_GRADE), {
    disabled: film.isSealed || !ungraded.length,
    title: `Record ${formatCount(ungraded.length, "ungraded finding")} as not seen`,
    "data-key": `${lineage} rest`,
  });
  return createElement(
    "section.card",
    { "aria-label": LINEAGE_LABELS[lineage], class: lineage },
    createElement("div.tools", createElement("h2", LINEAGE_LABELS[lineage]), button),
    createElement(
      "div.findings",
      entries.map((entry) => createEntryRow(film, entry)),
    ),
  );
}

export function createChecklistTab(film, signal) {
  const sections = createElement("div.checklist");
  const note = createElement(
    "p.soft",
    "A dashed grade is the model's, and signing accepts it. A finding with no grade is reported as not assessed. " +
      "To pin a cell as evidence, select it in its gallery and click Evidence.",
  );

  /** Arrows move the focus only, so that no grade changes without Enter or Space. */
  function getKeyAction({ key }) {
    const rowLength = film.catalog.grades.length;
    const offset = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -rowLength, ArrowDown: rowLength }[key];
    const buttons = [...sections.querySelectorAll(".grades button")];
    const index = buttons.indexOf(document.activeElement);
    return offset && (() => buttons[index < 0 ? 0 : index + offset]?.focus());
  }

  subscribe(film, ["about"], signal, () => {
    const entries = listEntries(film);
    renderIfChanged(sections, [entries, film.isSealed], () =>
      [...Map.groupBy(entries, (entry) => entry.lineage)].map(([lineage, group]) =>
        createLineageSection(film, lineage, group),
      ),
    );
  });
  const node = createElement("div.checklist-tab", { tabindex: 0 }, sections, note);
  return { node, getKeyAction, shortcuts: SHORTCUTS };
}
