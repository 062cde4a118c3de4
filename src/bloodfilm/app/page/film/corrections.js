// Edits to white cells. A bulk edit skips the cells whose type the reviewer is unlikely to have meant to change.
import { createButton, showToast } from "../dom.js";
import { formatCount, formatLabel } from "../format.js";

export const isPossibleBlast = (cell) =>
  cell.possible_blast && cell.cell_type !== "blast" && cell.cell_type !== "dropped";
export const needsDecision = (cell) =>
  (cell.possible_blast || cell.cell_type === "blast") && !(cell.reviewed && cell.cell_type !== "unidentified");
/** Includes the cells that resemble the reviewer's own blasts. */
export const mayBeBlast = (cell) => needsDecision(cell) || (!cell.reviewed && cell.suggestion === "blast");
export const getCellLabel = (film, cell) =>
  isPossibleBlast(cell) ? "Possible blast" : film.getLabel(cell.subtype || cell.cell_type);
export const listAttributeNames = (film) => Object.keys(film.about.choices).filter((name) => name !== "cell_type");

const isDropped = (cell) => cell.cell_type === "dropped";
const addEditedFields = (cell, names) => [...new Set([...cell.edited_fields.split(" "), ...names])].join(" ");

function createPatch(cell, changes) {
  const patch = { ...changes, edited_fields: addEditedFields(cell, Object.keys(changes)) };
  const type = changes.cell_type;
  if (!type) return patch;
  const subtype = changes.subtype ?? (type === cell.cell_type ? cell.subtype : "");
  const possible_blast = type === "unidentified" ? cell.possible_blast : type === "blast";
  return { ...patch, subtype, possible_blast, reason: "", reviewed: true };
}

function correctCells(film, cells, getChanges, label) {
  if (!cells.length) return undefined;
  const changes = Object.fromEntries(cells.map((cell) => [cell.id, getChanges(cell)]));
  const patches = Object.fromEntries(cells.map((cell) => [cell.id, createPatch(cell, changes[cell.id])]));
  return film.edit("correct_cells", { changes }, `${label} (${formatCount(cells.length, "cell")})`, patches);
}

/**
 * Returns the items that match no rule, and names the others in a toast.
 * @param {any[]} items
 * @param {{noun: string, matches: (item: any) => boolean}[]} rules
 * @param {string} advice
 */
export function excludeItems(items, rules, advice) {
  const groups = Map.groupBy(items, (item) => rules.find((rule) => rule.matches(item)));
  const counts = rules
    .filter((rule) => groups.has(rule))
    .map((rule) => formatCount(groups.get(rule).length, rule.noun));
  if (counts.length) showToast(`${new Intl.ListFormat("en").format(counts)} left unchanged: ${advice}`);
  return groups.get(undefined) ?? [];
}

/**
 * Possible blasts can be cleared together, but only after they were displayed, and with no other cell.
 * A decision on a group passes the set of its `dissenters` to skip, and is a bulk edit even if one cell is left.
 */
export function retypeCells(film, cells, type, { subtype = undefined, dissenters = undefined } = {}) {
  const isGroup = Boolean(dissenters);
  const changes = subtype ? { cell_type: type, subtype } : { cell_type: type };
  const label = film.getLabel(subtype ?? type);
  if (cells.length === 1 && !isGroup) return void correctCells(film, cells, () => changes, label);
  const isMixed = !cells.every(mayBeBlast);
  const rules = [
    {
      noun: "possible blast",
      matches: (cell) => type !== "blast" && mayBeBlast(cell) && (isMixed || !film.hasSeen(cell)),
    },
    { noun: "confirmed blast", matches: (cell) => type !== "blast" && cell.cell_type === "blast" && cell.reviewed },
    { noun: "dropped cell", matches: (cell) => type !== "dropped" && isDropped(cell) },
    { noun: "unlike cell", matches: (cell) => dissenters?.has(cell) },
  ];
  const advice = isGroup ? "look at each before you type it." : "look at each, and type it on its own.";
  const targets = excludeItems(cells, rules, advice);
  const editKey = correctCells(film, targets, () => changes, label);
  if (!editKey || isMixed || type === "blast" || type === "unidentified") return;
  const unseenCount = cells.length - targets.length;
  const text = `${formatCount(targets.length, "possible blast")} cleared as ${label.toLowerCase()}.`;
  const remainder = unseenCount ? ` ${formatCount(unseenCount, "possible blast")} left unchanged: not seen yet.` : "";
  showToast(
    text + remainder,
    createButton("Undo", () => film.undo(editKey)),
  );
}

export function confirmTypes(film, cells) {
  const hidesBlast = (cell) => mayBeBlast(cell) && cell.cell_type !== "blast";
  const rules = [
    { noun: "possible blast", matches: (cell) => isPossibleBlast(cell) || (cells.length > 1 && hidesBlast(cell)) },
    { noun: "unidentified cell", matches: (cell) => cell.cell_type === "unidentified" },
  ];
  const targets = excludeItems(cells, rules, "each needs a type's own key.");
  correctCells(film, targets, (cell) => ({ cell_type: cell.cell_type }), "confirming the type");
}

export function setSubtype(film, cells, type, subtype) {
  const rules = [{ noun: "cell", matches: (cell) => cell.cell_type !== type || isPossibleBlast(cell) }];
  const advice = `a subtype is set only on cells that are already typed as ${film.getLabel(type).toLowerCase()}.`;
  const label = `subtype ${subtype ? film.getLabel(subtype).toLowerCase() : "none"}`;
  correctCells(film, excludeItems(cells, rules, advice), () => ({ cell_type: type, subtype }), label);
}

function excludeNonCells(film, cells) {
  const rules = [
    { noun: "dropped cell", matches: isDropped },
    { noun: "other object", matches: (cell) => !film.isNucleated(cell) },
  ];
  return excludeItems(cells, rules, "only counted cells have attributes.");
}

export function setAttribute(film, cells, name, value) {
  correctCells(film, excludeNonCells(film, cells), () => ({ [name]: value }), formatLabel(name));
}

/** Confirms each cell's current attributes. The server supplies the values, since the page holds only one cell's. */
export function acceptAttributes(film, cells) {
  const targets = excludeNonCells(film, cells);
  if (!targets.length) return;
  const names = listAttributeNames(film);
  const patches = Object.fromEntries(targets.map((cell) => [cell.id, { edited_fields: addEditedFields(cell, names) }]));
  const label = `confirming the attributes (${formatCount(targets.length, "cell")})`;
  film.edit("accept_attributes", { cell_ids: Object.keys(patches) }, label, patches);
}

export const listReportCellIds = (film) => film.applyPatch({ id: "chosen", ids: film.about.report.chosen }).ids;

/** Adds a cell's image to the report's first page, or removes it. */
export function toggleReportCell(film, cell) {
  const previousIds = listReportCellIds(film);
  const ids = previousIds.includes(cell.id) ? previousIds.filter((id) => id !== cell.id) : [...previousIds, cell.id];
  const maxCount = film.catalog.max_report_cells;
  if (ids.length > maxCount) return showToast(`The report has room for ${maxCount} cells. Take one off first.`);
  const previous = { chosen: { ids: previousIds } };
  film.edit("set_report_cells", { cell_ids: ids }, "the cells on the report", { chosen: { ids } }, { previous });
}
