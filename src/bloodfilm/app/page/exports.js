// The export dialog, which saves results as a ZIP file for other programs.
import { showFormDialog } from "./dialogs.js";
import { createElement, showToast } from "./dom.js";
import { flushOutbox } from "./outbox.js";
import { ApiError, saveResponse, sendRequest, workspace } from "./server.js";

function createFormatOption({ name, label, description }, index) {
  return createElement(
    "label.check",
    createElement("input", { type: "radio", name: "format", value: name, checked: index === 0 }),
    createElement("span", createElement("b", label), " ", createElement("small", description)),
  );
}

function findFormat(name) {
  return workspace.formats.find((entry) => entry.name === name);
}

/** Exports one specimen or, without `specimenId`, the whole workspace. */
export function showExportDialog(specimenId = "", name = "all specimens") {
  async function submit({ format, keepNames }) {
    if (!(await flushOutbox())) throw new ApiError("Some changes are not saved yet, so the export would lack them.");
    const body = JSON.stringify({ format, specimen: specimenId, keep_names: Boolean(keepNames) });
    const response = await sendRequest("export_results", {}, { method: "POST", body });
    const hasPatient = findFormat(format).has_patient;
    await saveResponse(response, `bloodfilm-${specimenId ? `${hasPatient ? name : specimenId}-` : ""}${format}.zip`);
    showToast(decodeURIComponent(response.headers.get("bloodfilm-notes")));
  }

  const formats = createElement(
    "fieldset.stack.close",
    createElement("legend.unseen", "Format"),
    workspace.formats.map(createFormatOption),
  );
  const checkbox = createElement("input", { type: "checkbox", name: "keepNames", checked: true, disabled: true });
  formats.addEventListener("change", ({ target }) => {
    const { has_patient, has_images } = findFormat(target.value);
    Object.assign(checkbox, { checked: !has_images, disabled: has_patient });
  });
  const keepNamesOption = createElement("label.check", checkbox, "Keep the names of specimens and files");
  return showFormDialog(`Export ${name}`, [formats, keepNamesOption], "Save as ZIP", submit, "dialog.wide");
}
