// How the analyser's counts reach bloodfilm.
import { createElement, createField, createSelect } from "../dom.js";
import { formatCount, formatTime } from "../format.js";
import { createConnectionSection, createInput, createSettingsForm } from "./connections.js";

const COUNT_LABELS = { wbc: "White count", rbc: "Red count", hb: "Haemoglobin", plt: "Platelet count" };

function createAnalyserForm({ settings: { analyser }, unit_choices }, post) {
  function createUnitField([field, choices]) {
    const units = new Set([...choices, analyser.units[field]].filter(Boolean));
    const options = [["", "Not set"], ...[...units].map((unit) => [unit, unit])];
    return createField(COUNT_LABELS[field], createSelect({ name: field }, options, analyser.units[field] ?? ""));
  }

  async function save({ listen_address, senders, directory, ...units }) {
    const settings = {
      listen_address,
      senders: senders.split(/[\s,;]+/).filter(Boolean),
      directory,
      units: Object.fromEntries(Object.entries(units).filter(([, unit]) => unit)),
    };
    await post("set_analyser_settings", { settings });
    return "Saved.";
  }

  const content = [
    createElement(
      "p",
      "Counts go to the film with their accession, whichever comes first. A signed film never changes.",
    ),
    createElement(
      "div.details",
      createField(
        "Listen for HL7 (MLLP) at",
        createInput("listen_address", analyser.listen_address),
        "This computer's IP address and a port, such as 192.168.1.10:2575. Empty: off.",
      ),
      createField(
        "Accept only these senders",
        createInput("senders", analyser.senders.join(", ")),
        "The IP address of each analyser, with commas between.",
      ),
    ),
    createField(
      "Watch this folder",
      createInput("directory", analyser.directory),
      "Its full path on the computer that runs bloodfilm. It takes HL7 files and sheets. Empty: off.",
    ),
    createElement(
      "fieldset",
      createElement("legend", "Units, if the analyser states none"),
      createElement("div.details", Object.entries(unit_choices).map(createUnitField)),
    ),
  ];
  return createSettingsForm(content, [["Save", save]]);
}

function createAnalyserStatus({ analyser_errors, last_counts_time, waiting_counts_count }) {
  const waitingResults = formatCount(waiting_counts_count, "result has", "results have");
  return [
    analyser_errors.map((error) => createElement("p.notice.warning", error)),
    createElement(
      "p.soft",
      last_counts_time
        ? `The last counts arrived on ${formatTime(last_counts_time)}. ${waitingResults} no film.`
        : "No counts have arrived in the last week.",
    ),
  ];
}

/** @param {AbortSignal} signal */
export const createAnalyserSection = (signal) =>
  createConnectionSection(signal, createAnalyserForm, createAnalyserStatus);
