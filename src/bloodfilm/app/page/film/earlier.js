// The Earlier films tab: the other films with this patient ID, beside this one.
import { createFlagChip, createStatusPill } from "../bar.js";
import { createElement, renderIfChanged, runAction, setChildren, subscribe } from "../dom.js";
import { getJson } from "../server.js";
import {
  formatAbsoluteCount,
  formatCount,
  formatLabel,
  formatNumber,
  formatShare,
  formatTime,
  joinParts,
} from "../format.js";

/** A report that release 0.4 signed has no checklist. */
function formatGrades(film, { red, checklist }) {
  const grades = checklist.length
    ? checklist.map(({ label, reviewed, suggested }) => [label, reviewed || suggested])
    : (red?.findings ?? []).map(({ finding, grade }) => [film.getLabel(finding), grade]);
  const present = grades.filter(([, grade]) => !["", "none"].includes(grade));
  return present.map((pair) => pair.join(": ")).join("; ") || "No grade";
}

function createShareCell({ report }, type) {
  const line = report.differential.lines.find((other) => other.cell_type === type);
  const absolute = line && formatAbsoluteCount(line);
  return [formatShare(line), Boolean(absolute) && createElement("small", " ", absolute)];
}

function createReportCells(specimenId) {
  const node = createElement("div.sample");
  runAction(async () => {
    const tiles = await getJson("list_report_cells", { specimen: specimenId });
    setChildren(
      node,
      tiles.map(({ data_url, label }) => createElement("img", { src: data_url, alt: label, title: label })),
    );
  });
  return node;
}

function createColumnHeading({ id, date, name, report, warning, is_later }, index) {
  return createElement(
    "th",
    { scope: "col" },
    index ? createElement("a", { href: `#/film/${id}` }, formatTime(date)) : `This film, ${formatTime(date)}`,
    createElement("small", joinParts(report.details.patient_name, name, is_later && "a later film")),
    warning && createElement("small.problem", warning),
  );
}

function createComparison(film) {
  const columns = [{ ...film.about, id: film.id }, ...film.about.earlier];
  const lines = columns.flatMap(({ report }) => report.differential.lines);
  const types = new Set(
    lines.filter((line) => line.count && line.value !== null && !line.part_of).map((line) => line.cell_type),
  );
  const createRow = (heading, createCell) =>
    createElement(
      "tr",
      createElement("th", { scope: "row" }, heading),
      columns.map((column) => createElement("td", createCell(column))),
    );
  const rows = [
    createRow("Status", ({ status }) => createStatusPill(status)),
    createRow("Flags", ({ report }) =>
      createElement(
        "ul.flags",
        report.flags.map((flag) => createFlagChip(flag)),
      ),
    ),
    createRow("White cells counted", ({ report }) => formatNumber(report.differential.white_cells)),
    [...types].map((type) => createRow(film.getLabel(type), (column) => createShareCell(column, type))),
    createRow("Findings", ({ report }) => formatGrades(film, report)),
    createRow("Platelets", ({ report }) => formatLabel(report.red?.platelets.level ?? "")),
    createRow("Comment", ({ report }) => report.comment),
    createRow("Cells", ({ id }) => createReportCells(id)),
  ];
  const head = createElement("thead", createElement("tr", createElement("td"), columns.map(createColumnHeading)));
  return createElement("table.plain.comparison", head, createElement("tbody", rows));
}

function createContent(film) {
  const { earlier, other_film_count, report } = film.about;
  const patientId = report.details.patient_id;
  if (!patientId)
    return createElement("p.nothing", "Enter the patient ID under Details to see this patient's earlier films.");
  if (!earlier.length) return createElement("p.nothing", `No other film has the patient ID ${patientId}.`);
  const omittedCount = other_film_count - earlier.length;
  const note =
    omittedCount > 0 &&
    createElement("p.soft", `Search the worklist for ${patientId} to see ${formatCount(omittedCount, "more film")}.`);
  return createElement("div.column", createElement("div.card", createComparison(film)), note);
}

export function createEarlierTab(film, signal) {
  const node = createElement("div.page", { tabindex: 0, role: "region", "aria-label": "Earlier films" });
  subscribe(film, ["about"], signal, () => renderIfChanged(node, film.version, () => createContent(film)));
  return { node };
}
