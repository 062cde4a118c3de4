// The dialog with a button for every white-cell type and subtype of the catalog.
import { showDialog } from "../dialogs.js";
import { createButton, createDot, createElement } from "../dom.js";
import { getColour } from "../server.js";

/**
 * @param {import("./film.js").Film} film
 * @param {string} heading Names the cells that will be typed.
 * @param {(type: string, subtype?: string) => void} onChoice
 */
export function showTypeDialog(film, heading, onChoice) {
  function createChoice(label, type, subtype = undefined) {
    const action = () => {
      dialog.close();
      onChoice(type, subtype);
    };
    return createButton(label, action, { kind: subtype ? "" : "type" });
  }

  const createRow = ({ name, label, subtypes }) =>
    createElement(
      "div",
      { role: "group", "aria-label": label },
      createChoice([createDot(getColour(name)), label], name),
      subtypes.filter(Boolean).map((subtype) => createChoice(film.getLabel(subtype), name, subtype)),
    );
  const { choices } = film.catalog.white;
  const rows = choices.toSorted((a, b) => Number(!a.subtypes.length) - Number(!b.subtypes.length)).map(createRow);
  const dialog = showDialog("dialog.wide", heading, createElement("div.type-choices", rows));
}
