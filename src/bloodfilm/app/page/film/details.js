// The dialog that edits one film's details. Replacing an identifier, or a conflict, needs a confirmation.
import { createDetailsFields, readDetails } from "../details.js";
import { showFormDialog } from "../dialogs.js";
import { createButton, createElement, createTable, showToast } from "../dom.js";
import { ApiError, postJson } from "../server.js";
import { formatSentence } from "../format.js";

function createReview(film, { replacements, conflicts }) {
  const rows = replacements.map(({ label, old_value, new_value }) =>
    createElement(
      "tr",
      createElement("th", { scope: "row" }, label),
      createElement("td", { dir: "auto" }, old_value),
      createElement("td", { dir: "auto" }, createElement("b", new_value || "(empty)")),
    ),
  );
  return [
    rows.length > 0 && createElement("p", "This changes whose film ", createElement("b", film.about.name), " is."),
    rows.length > 0 && createTable("table.plain", ["", "Was", "Becomes"], rows),
    conflicts.map((conflict) => createElement("p.notice.warning", formatSentence(conflict))),
  ];
}

export function showDetailsDialog(film) {
  film.checkEditable();
  // The form keeps showing this revision while it is open, whatever the page receives meanwhile.
  const { revision, name, report } = film.about;

  async function submit(values) {
    const details = readDetails(values, report.details);
    const save = () => film.editNow("set_details", { details }, revision);
    const review = await postJson("check_details", { specimen: film.id, details });
    const isReplacement = review.replacements.length > 0;
    if (!isReplacement && !review.conflicts.length) return save();
    const verb = isReplacement ? "Replace" : "Save all the same";
    if (!(await showFormDialog("Check these details", createReview(film, review), verb, save))) {
      throw new ApiError("Nothing was saved.");
    }
    const editKey = film.about.undoable?.key;
    const oldValues = review.replacements.map(({ label, old_value }) => `${label} was ${old_value}.`);
    showToast(
      ["Saved.", ...oldValues].join(" "),
      createButton("Undo", () => film.undo(editKey)),
    );
  }

  return showFormDialog(`Details of ${name}`, createDetailsFields(report.details), "Save", submit, "dialog.wide");
}
