// The lab's calibration: the current version with its check, and the earlier versions.
import { showFormDialog } from "../dialogs.js";
import { createButton, createElement, createTable } from "../dom.js";
import { formatLabel, formatNumber, formatTime } from "../format.js";
import { postJson } from "../server.js";

const INTRODUCTION =
  "Stains and cameras differ from lab to lab, so bloodfilm learns yours from each film that you sign. " +
  "A signed report never changes, and a film under review changes only if you ask.";

const createRow = (...cells) =>
  createElement(
    "tr",
    cells.map((cell) => createElement("td", cell)),
  );

/**
 * @param {number} version
 * @param {() => Promise<void>} refresh
 */
function showUndoDialog(version, refresh) {
  const text = createElement(
    "p",
    "Waiting films go back to the version before it. The signed films that it added will not be learnt from again.",
  );
  const submit = () => postJson("undo_calibration", { version }).then(refresh);
  return showFormDialog(`Undo calibration ${version}`, text, "Undo it", submit);
}

function createCurrentVersion({ version, time, model_name, status, description, checks }, refresh) {
  const rows = checks.map(([label, before, after]) =>
    createRow(label, formatNumber(before), createElement("b", formatNumber(after))),
  );
  return [
    createElement("p", createElement("b", `Calibration ${version}: ${status}. `), description),
    rows.length > 0 && createTable("table.plain", ["On the signed films", "Without", "With"], rows),
    createElement(
      "div.actions",
      createButton(`Undo calibration ${version}…`, () => showUndoDialog(version, refresh)),
      createElement("small", `${formatTime(time)}, for ${model_name}`),
    ),
  ];
}

/**
 * @param {any[]} versions The response of `list_calibrations`.
 * @param {() => Promise<void>} refresh
 */
export function createCalibrationCard(versions, refresh) {
  const isCalibrated = versions.some(({ status }) => status === "in use");
  const earlierRows = versions
    .filter(({ can_undo }) => !can_undo)
    .map(({ version, time, status }) => createRow(`${version}`, formatTime(time), formatLabel(status)));
  return createElement(
    "div.card.stack",
    { id: "calibration" },
    createElement("h2", isCalibrated ? "Calibrated to this lab" : "Not calibrated to this lab"),
    createElement("p", INTRODUCTION),
    versions.filter(({ can_undo }) => can_undo).map((version) => createCurrentVersion(version, refresh)),
    earlierRows.length > 0 &&
      createElement(
        "details",
        createElement("summary", "Other versions"),
        createTable("table.plain", ["Version", "Made", "State"], earlierRows),
      ),
  );
}
