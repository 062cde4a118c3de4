// The note that says which of the lab's calibrations drafted a film, and offers the active one.
import { showFormDialog } from "../dialogs.js";
import { createButton, createElement, renderIfChanged, subscribe } from "../dom.js";
import { postJson } from "../server.js";

function showRedraftDialog(film) {
  const text = createElement(
    "p",
    "The lab's calibration has changed since this review began. Your decisions stay. " +
      "Other cells may get another type, so look through them again.",
  );
  async function submit() {
    await film.flush();
    await postJson("use_active_calibration", { specimen: film.id });
    await film.sync();
  }
  return showFormDialog("Draft this film again", text, "Draft it again", submit);
}

function createContent(film) {
  const version = film.about.report.calibration_version;
  const activeVersion = film.about.active_calibration_version;
  if (film.isSealed || film.about.drawn) return null;
  const offer = activeVersion ? `Use calibration ${activeVersion}…` : "Withdrawn: draft again…";
  return [
    createElement("a", { href: "#/lab/model" }, version ? `Lab calibration ${version}` : "Not calibrated to this lab"),
    version !== activeVersion && createButton(offer, () => showRedraftDialog(film)),
  ];
}

export function createCalibrationNote(film, signal) {
  const node = createElement("div.calibration-note", { role: "status" });
  subscribe(film, ["about"], signal, () => {
    const { status, report, active_calibration_version } = film.about;
    renderIfChanged(node, [status, report.calibration_version, active_calibration_version], () => createContent(film));
  });
  return node;
}
