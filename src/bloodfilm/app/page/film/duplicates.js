// The dialog for cells that overlapping photos show twice. The user can mark a pair as two different cells.
import { showDialog } from "../dialogs.js";
import { createButton, createElement, renderIfChanged, subscribe } from "../dom.js";
import { formatNumber } from "../format.js";
import { createCellImage } from "./images.js";

const PAGE_SIZE = 48;

/** With `cellId`, shows only the duplicates of that cell. */
export function showDuplicatesDialog(film, cellId = "") {
  const list = createElement("div.stack");
  const controller = new AbortController();
  let limit = PAGE_SIZE;

  const createFigure = (cell) =>
    createElement("figure", createCellImage(film, cell), createElement("figcaption", film.getImage(cell.image)?.name));

  function createPair(cell) {
    const label = "counting a sighting as a cell of its own";
    const separate = () =>
      film.edit("separate_duplicate", { cell_id: cell.id }, label, { [cell.id]: { duplicate_of: "" } });
    const button = createButton("Not the same cell", separate, { disabled: film.isSealed });
    return createElement("div.repeat", createFigure(film.getItem(cell.duplicate_of)), createFigure(cell), button);
  }

  function showMore() {
    limit += PAGE_SIZE;
    render();
  }

  function render() {
    const duplicates = film.cells
      .map((cell) => film.applyPatch(cell))
      .filter((cell) => cell.duplicate_of && (!cellId || cell.duplicate_of === cellId));
    const text = duplicates.length
      ? "In each pair, only the left one is counted."
      : "No cell is taken to have been seen twice.";
    renderIfChanged(list, [limit, film.isSealed, duplicates.map((cell) => cell.id)], () => [
      createElement("p.soft", text),
      createElement("div.repeats", duplicates.slice(0, limit).map(createPair)),
      duplicates.length > limit && createButton(`Show more of the ${formatNumber(duplicates.length)}`, showMore),
    ]);
  }

  subscribe(film, ["items"], controller.signal, render);
  showDialog("dialog.wide", `Cells seen twice · ${film.patient}`, list).addEventListener("close", () =>
    controller.abort(),
  );
}
