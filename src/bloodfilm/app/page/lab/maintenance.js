// The schedule of backups, and erasing a patient.
import { showFormDialog } from "../dialogs.js";
import { createButton, createElement, createField, createTable, setChildren } from "../dom.js";
import { getJson, postJson } from "../server.js";
import { formatCount, formatTime } from "../format.js";
import { createConnectionSection, createInput, createSettingsForm } from "./connections.js";

const DEFAULT_SCHEDULE = { directory: "", time: "02:00", retained_count: 7 };

function createScheduleForm({ settings }, post) {
  const { directory, time, retained_count } = settings.backup ?? DEFAULT_SCHEDULE;

  async function save(values) {
    const schedule = values.directory ? { ...values, retained_count: Number(values.retained_count) } : null;
    await post("set_backup_schedule", { schedule });
    return "Saved.";
  }

  const countAttributes = { type: "number", min: 1, max: 1000, required: true };
  const content = [
    createField(
      "Back up into this folder",
      createInput("directory", directory),
      "Its full path on the computer that runs bloodfilm, best on another drive. A backup is not encrypted. Empty: off.",
    ),
    createElement(
      "div.details",
      createField(
        "Each day at",
        createInput("time", time, { type: "time", required: true }),
        "Or at the next start, if bloodfilm is not running then.",
      ),
      createField("Backups to keep", createInput("retained_count", retained_count, countAttributes)),
    ),
  ];
  return createSettingsForm(content, [["Save", save]]);
}

function createBackupStatus({ settings, last_backup, is_backup_pending, backup_error }, post) {
  const lastBackup = last_backup ? `Last verified backup: ${formatTime(last_backup.time)}, ${last_backup.path}` : "";
  return [
    backup_error && createElement("p.notice.warning", backup_error),
    createElement(
      "p.aside",
      is_backup_pending ? "Backing up…" : lastBackup,
      settings.backup &&
        !is_backup_pending &&
        createButton("Back up now", () => post("start_backup"), { kind: "quiet" }),
    ),
  ];
}

/** @param {AbortSignal} signal */
export const createBackupSection = (signal) => createConnectionSection(signal, createScheduleForm, createBackupStatus);

function createPlanContent({ films, refiled_films, deleted_paths, undelivered_count }) {
  const createRow = (film) =>
    createElement(
      "tr",
      [film.patient_name, film.patient_id, film.name].map((text) => createElement("td", text)),
    );
  const refiledNames = refiled_films.map((film) => film.name).join(", ");
  return [
    films.length > 0 && createTable("table.plain", ["Patient", "Patient ID", "Film"], films.map(createRow)),
    refiledNames && createElement("p", `The patient is also cleared from the history of ${refiledNames}.`),
    undelivered_count > 0 &&
      createElement("p.notice.warning", `${formatCount(undelivered_count, "message")} will never be delivered.`),
    createElement("p", `This deletes ${formatCount(deleted_paths.length, "file")} too, and cannot be undone.`),
    createField("Type ERASE to confirm", createInput("confirmation", "", { required: true, pattern: "ERASE" })),
  ];
}

async function loadErasureLog() {
  const createRow = ({ time, author, film_count }) =>
    createElement(
      "tr",
      [formatTime(time), author || "No account", formatCount(film_count, "film")].map((text) =>
        createElement("td", text),
      ),
    );
  const rows = (await getJson("list_erasures")).toReversed().map(createRow);
  return (
    rows.length > 0 &&
    createElement(
      "section.card.stack",
      createElement("h2", "Earlier erasures"),
      createTable("table.plain", ["When", "By", "What"], rows),
    )
  );
}

export async function createErasureSection() {
  const outcome = createElement("div.stack", { role: "status" });
  const log = createElement("div", await loadErasureLog());

  async function erase(plan) {
    const { mentions } = await postJson("erase_patient", { plan });
    const warnings = [
      ...plan.external_directories.map((path) => `Original images outside the workspace were not deleted: ${path}`),
      ...mentions.map((mention) => `The name or an ID is still in ${mention}`),
    ];
    form.reset();
    setChildren(
      outcome,
      createElement("p.notice.done", "Erased. Earlier backups, exports and the lab's system still hold this patient."),
      warnings.map((text) => createElement("p.notice.warning", text)),
    );
    setChildren(log, await loadErasureLog());
  }

  async function findFilms(values) {
    const plan = await postJson("plan_erasure", values);
    setChildren(outcome);
    await showFormDialog("Erase this patient?", createPlanContent(plan), "Erase", () => erase(plan));
    return "";
  }

  const content = [
    createElement("p", "Erasing deletes a patient's films, photos, details and signed reports from this workspace."),
    createElement(
      "div.details",
      createField("Patient ID", createInput("patient_id", "")),
      createField("Film's name", createInput("film_name", ""), "For a film that has no patient ID."),
    ),
  ];
  const form = createSettingsForm(content, [["Find the films", findFilms]]);
  return [form, outcome, log];
}
