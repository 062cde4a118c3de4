// The patient bar, which stays visible on every tab.
import { createStatusPill } from "../bar.js";
import { createMenu } from "../dialogs.js";
import { createButton, createElement, navigateTo, renderIfChanged, subscribe } from "../dom.js";
import { showExportDialog } from "../exports.js";
import { showAddFilesDialog } from "../intake.js";
import { saveStatusLabel } from "../saving.js";
import { workspace } from "../server.js";
import { createAccountMenu } from "../session.js";
import { formatLabel, formatTime, joinParts } from "../format.js";
import { listConsultationMenuEntries } from "./consultation.js";
import { showDetailsDialog } from "./details.js";
import { showDuplicatesDialog } from "./duplicates.js";
import { showMergeDialog, showRemoveDialog, showRenameDialog, showSplitDialog } from "./specimen.js";

function createIdentity(film) {
  const { name, drawn, status, report } = film.about;
  const { patient_id, accession, birth_date, sex, collected } = report.details;
  const text = joinParts(
    patient_id !== film.patient && patient_id,
    birth_date && `born ${formatTime(birth_date)}`,
    formatLabel(sex),
    accession,
    name !== film.patient && name !== accession && name,
    collected && `collected ${formatTime(collected)}`,
    drawn && "drawn, not blood",
  );
  return [
    createElement("h1", { dir: "auto" }, film.patient),
    createStatusPill(status),
    createElement("p", text || "No details yet"),
  ];
}

export function createPatientBar(film, signal, showShortcuts) {
  const identity = createElement("div.identity");
  const menu = createMenu("More", [
    ["Edit details…", () => showDetailsDialog(film)],
    ["Add photos or videos…", () => showAddFilesDialog(film)],
    ...(workspace.account ? listConsultationMenuEntries(film) : []),
    ["Cells seen twice…", () => showDuplicatesDialog(film)],
    ["Export…", () => showExportDialog(film.id, film.about.name)],
    ["Rename…", () => showRenameDialog(film)],
    ["Merge with another specimen…", () => showMergeDialog(film)],
    ["Split off some photos…", () => showSplitDialog(film)],
    ["Remove…", () => showRemoveDialog(film)],
    ["Keys", showShortcuts],
  ]);
  const undoButton = createButton("Undo", () => film.undo());
  const detailsButton = createButton("Details", () => showDetailsDialog(film), { kind: "roomy" });
  const signButton = createButton("Sign…", () => navigateTo(film.buildHash("report", "sign")), { kind: "primary" });
  subscribe(film, ["about"], signal, () => {
    const { report, name, status, undoable } = film.about;
    document.title = `${film.patient} · bloodfilm`;
    renderIfChanged(identity, [report.details, name, status], () => createIdentity(film));
    for (const button of [undoButton, detailsButton, signButton]) button.disabled = film.isSealed;
    undoButton.title = undoable ? `Undo: ${undoable.description}` : "";
  });
  return createElement(
    "header.bar.patient",
    createElement("a.back", { href: "#/", "aria-label": "Worklist" }, "‹", createElement("span.roomy", " Worklist")),
    identity,
    createElement(
      "div.actions",
      saveStatusLabel,
      undoButton,
      detailsButton,
      menu,
      signButton,
      workspace.account && createAccountMenu(),
    ),
  );
}
