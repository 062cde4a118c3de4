// The differential count beside the gallery, and the progress of the review.
import { createButton, createDot, createElement, createTable, renderIfChanged, setText, subscribe } from "../dom.js";
import { getColour } from "../server.js";
import { formatAbsoluteCount, formatCount, formatNumber, formatShare, formatTime } from "../format.js";
import { CellBuckets } from "./buckets.js";
import { mayBeBlast, needsDecision } from "./corrections.js";

const INTERPRETATION_LABELS = { L: "Low", H: "High" };

const bucketsByFilm = new WeakMap();

/** Counted in the page, so that the counts update at once, even while the server is unreachable. */
function countCells(film) {
  const getKey = (cell) => `${needsDecision(cell)} ${mayBeBlast(cell)} ${cell.cell_type}`;
  if (!bucketsByFilm.has(film)) bucketsByFilm.set(film, new CellBuckets(getKey, () => 0));
  const countsByType = Object.create(null);
  let undecidedCount = 0;
  let blastLikeCount = 0; // suggested as blasts by the reviewer's decisions alone; they do not block signing
  for (const cells of bucketsByFilm.get(film).update(film.listUniqueCells()).values()) {
    countsByType[cells[0].cell_type] = (countsByType[cells[0].cell_type] ?? 0) + cells.length;
    if (needsDecision(cells[0])) undecidedCount += cells.length;
    else if (mayBeBlast(cells[0])) blastLikeCount += cells.length;
  }
  return { countsByType, undecidedCount, blastLikeCount };
}

export function measureProgress(film) {
  const { undecidedCount, blastLikeCount } = countCells(film);
  const totalCount = film.listUniqueCells().length;
  return {
    totalCount,
    unseenCount: film.countUnseenCells(),
    undecidedCount,
    blastLikeCount: film.isSealed ? 0 : blastLikeCount,
  };
}

export const describeBlastLikeCells = (count) =>
  `${formatCount(count, "other cell is", "other cells are")} like your blasts`;

function createRow(film, line, count, previousFilm, moveToType) {
  const type = line.cell_type;
  const interpretation = INTERPRETATION_LABELS[line.interpretation];
  const limits = line.low === null ? null : `95% limits ${line.low.toFixed(1)}–${line.high.toFixed(1)}`;
  const label = [!line.part_of && createDot(getColour(type)), createElement("span", film.getLabel(type))];
  const heading = moveToType
    ? createButton(label, () => moveToType(type), { kind: "plain", "data-key": type })
    : createElement("span.plain", label);
  const mark = interpretation && createElement("abbr.mark", { title: interpretation }, line.interpretation);
  const absolute = count > 0 && createElement("small", formatAbsoluteCount(line));
  const previousLine = previousFilm?.report.differential.lines.find((other) => other.cell_type === type);
  return createElement(
    "tr",
    { "data-type": type, class: line.part_of ? "part" : count ? null : "zero" },
    createElement("th", { scope: "row" }, heading),
    createElement("td.count", formatNumber(count)),
    createElement("td.share", { title: limits }, mark, formatShare(line), absolute),
    previousFilm && createElement("td.soft", formatShare(previousLine)),
  );
}

function createDifferentialTable(film, counts, previousFilm, moveToType) {
  const { lines, white_cells } = film.about.report.differential;
  const getCount = (line) => (line.part_of ? line.count : (counts[line.cell_type] ?? 0));
  const rows = lines
    .filter((line) => getCount(line) || film.catalog.white_types.includes(line.cell_type))
    .map((line) => createRow(film, line, getCount(line), previousFilm, moveToType));
  return [
    createElement("h2", "Differential", createElement("small", formatCount(white_cells, "white cell"))),
    createTable("table.differential", ["Type", "Cells", "Share", ...(previousFilm ? ["Last"] : [])], rows),
    previousFilm && createElement("small", `Last: this patient's film of ${formatTime(previousFilm.date)}.`),
  ];
}

function createProgress({ totalCount, unseenCount, undecidedCount, blastLikeCount }, moveToUnreviewed) {
  if (!totalCount) return [];
  const seenCount = totalCount - unseenCount;
  const text = unseenCount
    ? `${formatNumber(seenCount)} of ${formatCount(totalCount, "cell")} seen`
    : "Every cell has been seen";
  return [
    createElement("progress", { max: totalCount, value: seenCount, "aria-label": "Cells seen" }),
    createElement("p", text),
    undecidedCount > 0 && createElement("p.problem", `${formatCount(undecidedCount, "possible blast")} to decide`),
    blastLikeCount > 0 && createElement("p.problem", describeBlastLikeCells(blastLikeCount)),
    unseenCount + undecidedCount + blastLikeCount > 0 &&
      createButton("Next", moveToUnreviewed, {
        shortcut: "J",
        "data-key": "next",
        title: "Next cell to see or decide",
      }),
  ];
}

export function createDifferentialPanel(film, signal, { moveToType = undefined, moveToUnreviewed = undefined } = {}) {
  const table = createElement("div", { id: "lines" });
  const progressNode = createElement("div.left-to-do");
  const node = createElement("section.side", { "aria-label": "Differential", tabindex: 0 }, table, progressNode);
  subscribe(film, ["about"], signal, () => {
    const counts = countCells(film).countsByType;
    const progress = measureProgress(film);
    // A film with another name or birth date may be another patient's, so it is not shown without its warning.
    const previousFilm = moveToType && film.about.earlier.find((other) => !other.warning && !other.is_later);
    node.classList.toggle("compared", Boolean(previousFilm));
    table.classList.toggle("stale", film.hasUnsavedEdits);
    const dependencies = [film.version, Object.keys(counts).sort()];
    renderIfChanged(table, dependencies, () => createDifferentialTable(film, counts, previousFilm, moveToType));
    for (const row of table.querySelectorAll("tr[data-type]:not(.part)")) {
      setText(row.querySelector(".count"), formatNumber(counts[row.dataset.type] ?? 0));
    }
    if (moveToUnreviewed) renderIfChanged(progressNode, progress, () => createProgress(progress, moveToUnreviewed));
  });
  return node;
}
