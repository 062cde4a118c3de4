// The progress of a specimen's uploads and analysis, and warnings about its files.
import { showDialog } from "../dialogs.js";
import { createButton, createElement, createTable, renderIfChanged, subscribe } from "../dom.js";
import { showAddFilesDialog } from "../intake.js";
import { postJson } from "../server.js";
import { cancelTransfer, createMissingFilesWarning, transfers, uploadEvents } from "../uploads.js";
import { formatCount, formatLabel, formatNumber, joinParts } from "../format.js";
import { showSharedPhotosDialog } from "./specimen.js";

const MAX_LISTED_FILES = 200;

function listFailures(film) {
  const unreadableImages = film.about.images.filter((image) => image.error);
  return [
    ...(transfers.get(film.id)?.failed ?? []),
    ...unreadableImages.map(({ name, error }) => ({ name, cause: error })),
  ];
}

const listPoorImages = (film) => film.about.images.filter((image) => image.hints.length);

function showFileProblemsDialog(film) {
  const createRow = (name, ...content) => createElement("tr", createElement("td", name), createElement("td", content));
  const createAdvice = (hint) => createElement("p", createElement("b", `${formatLabel(hint.label)}. `), hint.advice);
  const rows = [
    ...listFailures(film).map(({ name, cause }) => createRow(name, createElement("b.problem", "Not read: "), cause)),
    ...listPoorImages(film).map((image) => createRow(image.name, image.hints.map(createAdvice))),
  ];
  const table = createTable("table.plain", ["File", "What to do"], rows.slice(0, MAX_LISTED_FILES));
  const omittedCount = rows.length - MAX_LISTED_FILES;
  const note =
    omittedCount > 0 && createElement("p.soft", `${formatNumber(omittedCount)} more are listed in images.csv.`);
  showDialog("dialog.wide", "Files to check", table, note);
}

function getActivity(film) {
  const transfer = transfers.get(film.id);
  if (transfer?.active) return { verb: "Receiving", done: transfer.sent, total: transfer.total };
  return film.run?.active ? { verb: "Analysing", done: film.run.done, total: film.run.total } : null;
}

function summarizeFileProblems(film) {
  const failures = listFailures(film);
  const poorImages = listPoorImages(film);
  const hintLabels = new Set(poorImages.flatMap((image) => image.hints.map((hint) => hint.label)));
  return joinParts(
    failures.length === 1 && `${failures[0].name} was not read: ${failures[0].cause}`,
    failures.length > 1 && `${formatCount(failures.length, "file")} were not read`,
    poorImages.length > 0 &&
      `${formatCount(poorImages.length, "field")} worth taking again (${[...hintLabels].join(", ")})`,
  );
}

const createWarning = (text, button = undefined) =>
  createElement("p.strip.warning", createElement("span", text), button);

function createMixUpWarning(film) {
  const { mixed_with, shared_photos } = film.about;
  if (!mixed_with.length && !shared_photos.length) return null;
  const names = new Set([...mixed_with, ...shared_photos.map((photo) => photo.other_specimen_name)]);
  const button = shared_photos.length > 0 && createButton("Say whose they are", () => showSharedPhotosDialog(film));
  return createWarning(
    `Some of these images are also in ${[...names].join(", ")}. Check whose film they show.`,
    button,
  );
}

export function createProgressStrip(film, signal) {
  const label = createElement("span", { role: "status" });
  const progressBar = createElement("progress", { "aria-label": "Progress" });
  const cancelButton = createButton("Cancel", () => cancelTransfer(film.id).then(() => film.sync()));
  const activityStrip = createElement("div.strip", label, progressBar, cancelButton);
  const warnings = createElement("div");
  const startAnalysis = () => postJson("start_analysis", { specimen: film.id }).then(() => film.sync());

  function renderActivity({ verb, done, total }) {
    label.textContent = total ? `${verb} ${formatNumber(done)} of ${formatCount(total, "file")}` : `${verb}…`;
    if (done) Object.assign(progressBar, { max: total, value: done });
    else progressBar.removeAttribute("value");
  }

  function render() {
    const activity = getActivity(film);
    activityStrip.hidden = !activity;
    if (activity) renderActivity(activity);
    const { waiting, problem, missing } = activity ? { waiting: 0, problem: "", missing: null } : film.run;
    const fileProblems = summarizeFileProblems(film);
    const { mixed_with, shared_photos } = film.about;
    renderIfChanged(warnings, [waiting, problem, missing, fileProblems, mixed_with, shared_photos], () => [
      createMixUpWarning(film),
      !activity && createMissingFilesWarning(film, () => showAddFilesDialog(film)),
      problem && createWarning(`The analysis stopped: ${problem}`),
      waiting > 0 &&
        createWarning(`${formatCount(waiting, "file")} not analysed yet.`, createButton("Analyse", startAnalysis)),
      fileProblems &&
        createWarning(
          fileProblems,
          createButton("Show", () => showFileProblemsDialog(film)),
        ),
    ]);
  }

  const handleUploadChange = () => (transfers.get(film.id)?.active ? render() : film.syncInBackground().then(render));
  uploadEvents.addEventListener("change", handleUploadChange, { signal });
  subscribe(film, ["about"], signal, render);
  return createElement("section", { "aria-label": "Files" }, activityStrip, warnings);
}
