// A larger view of one cell from the original photo, or of two cells side by side at the same scale.
import { showDialog } from "../dialogs.js";
import { createButton, createElement, runAction, setChildren } from "../dom.js";
import { getJson } from "../server.js";

const RULER_UM = 10;

function createFigure(film, item, caption) {
  const frame = createElement("div.closeup");
  const note = createElement("small", film.getImage(item.image)?.name);
  runAction(async () => {
    const { data_url, width_um, is_original } = await getJson("get_closeup", { specimen: film.id, item: item.id });
    const ruler = width_um && createElement("span.ruler", `${RULER_UM} µm`);
    if (ruler) ruler.style.width = `${(100 * RULER_UM) / width_um}%`;
    setChildren(frame, createElement("img", { src: data_url, alt: caption }), ruler);
    if (!is_original) note.append(" · the original is not at hand, so this is the stored picture");
  });
  return createElement("figure", frame, createElement("figcaption", createElement("b", caption), note));
}

/** One image can be pinned on the left while the other follows the gallery's cursor. */
export function showCloseupDialog(film, gallery, getCaption) {
  const { selection } = gallery;
  if (!selection.current) return;
  const pair = selection.targets.length === 2 ? selection.targets : [];
  let pinnedItem = pair.find((item) => item.id !== selection.current.id) ?? null;
  const figures = createElement("div.closeups");
  const pinButton = createButton("", togglePin);

  function render() {
    const items = [pinnedItem, selection.current].filter(Boolean);
    setChildren(
      figures,
      items.map((item) => createFigure(film, item, getCaption(item))),
    );
    pinButton.textContent = pinnedItem ? "Show one only" : "Hold this one, to compare";
  }

  function moveBy(offset) {
    gallery.moveTo(selection.cursor + offset, { clear: true });
    render();
  }

  function togglePin() {
    pinnedItem = pinnedItem ? null : selection.current;
    moveBy(pinnedItem ? 1 : 0);
  }

  const controls = createElement(
    "div.actions",
    pinButton,
    createButton("‹ Previous", () => moveBy(-1), { repeatable: true }),
    createButton("Next ›", () => moveBy(1), { repeatable: true }),
  );
  const dialog = showDialog("dialog.large", `Larger view · ${film.patient}`, figures, controls);
  dialog.addEventListener("keydown", (event) => {
    const close = () => event.repeat || dialog.close();
    const action = { ArrowLeft: () => moveBy(-1), ArrowRight: () => moveBy(1), d: close }[event.key];
    if (!action) return;
    event.stopPropagation();
    action();
  });
  render();
}
