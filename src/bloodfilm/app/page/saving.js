// The save status: a label in the bar, and a banner for edits that are blocked or were rejected.
import { createButton, createElement, renderIfChanged } from "./dom.js";
import { dismissEdit, getBlockingReason, listRejectedEdits, listUnsavedEdits, outbox } from "./outbox.js";
import { connection, isOnline, OFFLINE_MESSAGE } from "./server.js";
import { formatCount } from "./format.js";

export const saveStatusLabel = createElement("span.save-state", { id: "saved" });

function createRejectionNotice(edit) {
  const reason = edit.rejection.replace(/^Not saved: ./, (prefix) => prefix.at(-1).toUpperCase());
  const text = `Not saved for ${edit.patient}: ${edit.label}. ${reason}`;
  return createElement(
    "p",
    text,
    createButton("Dismiss", () => dismissEdit(edit)),
  );
}

function render() {
  const unsavedCount = listUnsavedEdits().length;
  const rejectedEdits = listRejectedEdits();
  const isBlocked = unsavedCount > 0 && Boolean(getBlockingReason());
  let warning = isOnline() ? "" : OFFLINE_MESSAGE;
  let status = rejectedEdits.length ? "Not all saved" : "All saved";
  if (isBlocked) {
    warning = `${formatCount(unsavedCount, "change")} not saved yet, and kept in this browser. ${getBlockingReason()}`;
    status = `${unsavedCount} not saved`;
  } else if (unsavedCount) {
    status = "Saving…";
  }
  saveStatusLabel.textContent = status;
  saveStatusLabel.classList.toggle("stuck", isBlocked || rejectedEdits.length > 0);
  renderIfChanged(document.getElementById("trouble"), [warning, rejectedEdits.map((edit) => edit.key)], () => [
    warning && createElement("p", warning),
    rejectedEdits.map(createRejectionNotice),
  ]);
}

outbox.addEventListener("change", render);
connection.addEventListener("change", render);
render();
