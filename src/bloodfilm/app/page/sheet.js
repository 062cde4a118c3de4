// Loading a details sheet: a preview of each row's film, then a summary of what was applied.
import { formatUnit } from "./details.js";
import { showDialog, showFormDialog } from "./dialogs.js";
import { createButton, createElement, createField, createSelect, createTable, runAction, setChildren } from "./dom.js";
import { ApiError, putFile, workspace } from "./server.js";
import { formatCount, formatSentence, formatTime, joinParts } from "./format.js";

/**
 * @typedef {object} SheetOptions The user's choices, as in `app.api.sheets.SheetOptions`.
 * @property {string} day The ISO date on which the films were added, "all", or "" for the latest batch.
 * @property {Record<string, string>} units By field.
 * @property {Record<number, string>} assignments The specimen ID by row number; "" skips the row.
 */

const OUTCOME_LABELS = {
  preview: { set: "Will be set", unchanged: "Already set", refused: "Refused", unmatched: "No film" },
  applied: { set: "Set", unchanged: "Already set", refused: "Refused", unmatched: "No film" },
};
const OUTCOME_ORDER = ["refused", "set", "unchanged", "unmatched"];

/** The last applied sheet, kept across screens until the user dismisses it. */
let lastResult = null;

function describeCounts(details) {
  const formatCountField = ([name, [unit]]) =>
    details[name] !== null && `${workspace.field_labels[name]} ${details[name]} ${formatUnit(unit)}`;
  return joinParts(...Object.entries(workspace.count_units).map(formatCountField));
}

function createPatientCell(details) {
  if (!details) return createElement("td");
  const { patient_name, patient_id, accession, birth_date } = details;
  return createElement(
    "td",
    joinParts(patient_name, patient_id, accession, birth_date && `born ${formatTime(birth_date)}`),
    createElement("small", describeCounts(details)),
  );
}

/**
 * @param {any} preview
 * @param {Record<string, string>} outcomeLabels
 * @param {(row: any) => unknown} createFilmCell
 */
function createReport({ rows, unread_columns, films_without_row }, outcomeLabels, createFilmCell) {
  const createRow = (row) =>
    createElement(
      "tr",
      { class: row.outcome === "refused" ? "refused" : row.conflicts.length > 0 && "conflict" },
      createElement("td", row.number),
      createElement("td", row.key),
      createPatientCell(row.details),
      createElement("td", createFilmCell(row)),
      createElement(
        "td",
        createElement("b", outcomeLabels[row.outcome]),
        [row.message, ...row.conflicts].filter(Boolean).map((text) => createElement("small", formatSentence(text))),
      ),
    );
  const sortedRows = rows.toSorted((a, b) => OUTCOME_ORDER.indexOf(a.outcome) - OUTCOME_ORDER.indexOf(b.outcome));
  const createWarning = (id, heading, names) =>
    names.length > 0 && createElement("p.notice.warning", { id }, createElement("b", heading), names.join(", "));
  return [
    createWarning("unread-columns", "Columns that are not read:", unread_columns),
    createWarning("films-without-row", "Films without a row:", films_without_row),
    createTable("table.plain.sheet-rows", ["Row", "Specimen", "Patient", "Film", "Result"], sortedRows.map(createRow)),
  ];
}

/** Creates a row's list of films. The options are added on first use, since rows times films can be millions. */
function createFilmSelect(row, films, onChange) {
  const describeFilm = (film) => joinParts(film.name, film.patient, `added ${formatTime(film.created)}`);
  const select = createSelect(
    {
      "aria-label": `Film for row ${row.number}`,
      "data-key": `row ${row.number}`,
      onchange: () => onChange(select.value),
    },
    [["", "No film"]],
  );
  if (row.specimen_id) select.add(new Option(row.specimen_name, row.specimen_id, true, true));
  function addOptions() {
    if (select.length > (row.specimen_id ? 2 : 1)) return;
    for (const film of films) if (film.id !== row.specimen_id) select.add(new Option(describeFilm(film), film.id));
  }
  for (const type of ["focus", "pointerdown"]) select.addEventListener(type, addOptions, { once: true });
  const film = row.specimen_id && films.find(({ id }) => id === row.specimen_id);
  return [select, film && createElement("small", joinParts(film.patient, `added ${formatTime(film.created)}`))];
}

function showResultDialog({ fileName, preview }) {
  const report = createReport(preview, OUTCOME_LABELS.applied, (row) => row.specimen_name);
  showDialog(
    "dialog.sheet",
    `Details from ${fileName}`,
    createElement("div.stack", createElement("p", formatSentence(preview.summary)), report),
  );
}

/** Returns the summary of the last applied sheet for the worklist, or null. */
export function createSheetNotice() {
  if (!lastResult) return null;
  const { fileName, preview } = lastResult;
  const hasWarnings =
    preview.films_without_row.length ||
    preview.unread_columns.length ||
    preview.rows.some((row) => ["refused", "unmatched"].includes(row.outcome) || row.conflicts.length);
  function dismissNotice() {
    lastResult = null;
    notice.remove();
  }
  const notice = createElement(
    "p.notice",
    { id: "sheet-summary", role: "status", class: hasWarnings ? "warning" : "done" },
    createElement("span", createElement("b", `${fileName}: `), formatSentence(preview.summary)),
    createButton("Show the rows", () => showResultDialog(lastResult)),
    createButton("Dismiss", dismissNotice),
  );
  return notice;
}

/**
 * Previews a sheet, and applies it once the user accepts the preview.
 * @param {File} file
 */
export async function showSheetDialog(file) {
  const body = createElement("div.stack");
  /** @type {SheetOptions} */
  const options = { day: "", units: {}, assignments: {} };
  const questions = new Map(); // by field; answered questions stay, so that an answer can be changed
  const sendSheet = (route, query = {}) =>
    putFile(route, { name: file.name, options: JSON.stringify(options), ...query }, file);
  let shown;
  let requestCount = 0;

  function createUnitQuestion({ field, heading, value, units }) {
    const choices = [["", "Choose the unit"], ...units.map((unit) => [unit, formatUnit(unit)])];
    const onchange = ({ target }) => {
      if (target.value) options.units[field] = target.value;
      else delete options.units[field];
      runAction(loadPreview);
    };
    const select = createSelect({ required: true, "data-key": field, onchange }, choices, options.units[field] ?? "");
    return createElement(
      "label.notice.warning",
      `The column “${heading}” gives no unit, and ${value} fits more than one. Its unit is`,
      select,
    );
  }

  function createBatchField({ days }) {
    const choices = [
      ["", "The latest batch"],
      ...days.map((day) => [day, `Added on ${formatTime(day)}`]),
      ["all", "All films"],
    ];
    const onchange = ({ target }) => {
      Object.assign(options, { day: target.value, assignments: {} });
      runAction(loadPreview);
    };
    return createField(
      "Films that this sheet is for",
      createSelect({ "data-key": "day", onchange }, choices, options.day),
    );
  }

  function assignRow(row, specimenId) {
    options.assignments[row.number] = specimenId;
    runAction(loadPreview);
  }

  async function loadPreview() {
    const requestNumber = ++requestCount;
    const response = await sendSheet("preview_sheet");
    if (requestNumber !== requestCount) return;
    shown = response;
    const { preview, films } = response;
    for (const question of preview.unit_questions) questions.set(question.field, question);
    const setCount = preview.rows.filter((row) => row.outcome === "set").length;
    setChildren(
      body,
      createElement(
        "div.tools",
        createElement(
          "p",
          `Nothing is changed yet. ${formatCount(setCount, "film")} will get details from ${formatCount(preview.rows.length, "row")}.`,
        ),
        createBatchField(response),
      ),
      [...questions.values()].map(createUnitQuestion),
      createReport(preview, OUTCOME_LABELS.preview, (row) =>
        createFilmSelect(row, films, (specimenId) => assignRow(row, specimenId)),
      ),
    );
  }

  async function submit() {
    const { preview, is_applied } = await sendSheet("apply_sheet", { digest: shown.digest });
    if (!is_applied) {
      await loadPreview();
      throw new ApiError("The films have changed since the preview. Check it again.");
    }
    lastResult = { fileName: file.name, preview };
  }

  try {
    await loadPreview();
  } catch (error) {
    if (!error.isUserFacing) throw error;
    return showDialog("dialog", "The sheet was not read", createElement("p.problem", error.message));
  }
  return showFormDialog(`Preview of ${file.name}`, body, "Apply", submit, "dialog.sheet");
}
