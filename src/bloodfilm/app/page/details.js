// The form fields for a specimen's patient, request and blood counts. Labels, units and limits come from the server.
import { createElement, createField, createSelect } from "./dom.js";
import { workspace } from "./server.js";

const SEX_OPTIONS = [
  ["", "Not given"],
  ["female", "Female"],
  ["male", "Male"],
  ["other", "Other"],
];
const CORRECTED_OPTIONS = [
  ["", "Not known"],
  ["yes", "Yes"],
  ["no", "No"],
];

/** Typesets the exponent in a unit such as "10^9/L". */
export const formatUnit = (unit) =>
  unit
    .replace(/^10/, "×10")
    .replace(/\^(\d+)/, (_, digits) => [...digits].map((digit) => "⁰¹²³⁴⁵⁶⁷⁸⁹"[digit]).join(""));

/**
 * Creates the input for a blood count, and its list of units. The preselected standard unit has an empty value: only a
 * unit that the user chose is sent, so the server still rejects a bare number that fits two units.
 * @param {string} name A key of `workspace.count_units`.
 * @param {number | null} value
 * @param {boolean} isUnitUnknown
 */
function createCountField(name, value, isUnitUnknown) {
  const label = workspace.field_labels[name];
  const options = workspace.count_units[name].map((unit) => [unit, formatUnit(unit)]);
  const input = createElement("input", {
    name,
    value: value ?? "",
    inputmode: "decimal",
    "aria-label": label,
    size: 5,
  });
  const unitSelect = createSelect({ name: `${name}_unit`, "aria-label": `Unit of ${label}` }, options);
  const [firstOption] = unitSelect.options;
  firstOption.value = "";

  function promptForUnit() {
    if (unitSelect.options.length > options.length || unitSelect.value) return;
    unitSelect.add(new Option(firstOption.text, options[0][0]), 1);
    firstOption.text = "Unit?";
  }

  if (options.length > 1) input.addEventListener("fielderror", promptForUnit);
  if (isUnitUnknown) promptForUnit();
  return createElement("div.field", createElement("span", label), createElement("div.quantity", input, unitSelect));
}

/** @param {Record<string, any>} details The stored details, for an existing specimen. */
export function createDetailsFields(details = {}) {
  const labels = workspace.field_labels;
  const createInput = (name, attributes = {}) =>
    createElement("input", {
      name,
      value: details[name] ?? "",
      maxlength: workspace.limits.text_length,
      ...attributes,
    });
  const createTextField = (name, attributes) => createField(labels[name], createInput(name, attributes));
  const [date = "", time = ""] = (details.collected ?? "").split("T");
  const corrected = { true: "yes", false: "no" }[details.wbc_corrected] ?? "";
  const isUnitUnknown = Boolean(details.wbc_without_unit);
  const otherCounts = Object.keys(workspace.count_units).filter((name) => name !== "wbc");
  return createElement(
    "fieldset.details.patient",
    createElement("legend.unseen", "Patient and blood counts"),
    createElement("div.span-2", createTextField("patient_name", { autofocus: true })),
    createTextField("patient_id"),
    createTextField("accession"),
    createTextField("birth_date", { type: "date" }),
    createField(labels.sex, createSelect({ name: "sex" }, SEX_OPTIONS, details.sex ?? "")),
    createTextField("collected", { type: "date", value: date }),
    createField("Collection time", createInput("collected_time", { type: "time", value: time.slice(0, 5) })),
    isUnitUnknown &&
      createElement(
        "p.notice.warning.span-all",
        "The white count was stored without a unit. Choose one to get absolute counts.",
      ),
    createCountField("wbc", details.wbc ?? details.wbc_without_unit, isUnitUnknown),
    createField(labels.wbc_corrected, createSelect({ name: "wbc_corrected" }, CORRECTED_OPTIONS, corrected)),
    otherCounts.map((name) => createCountField(name, details[name], false)),
    createTextField("requester"),
    createTextField("ward"),
    createElement("div.span-all", createTextField("clinical_details", { maxlength: null })),
  );
}

/**
 * Converts the form's values to the text fields that the server parses.
 * @param {Record<string, string>} values
 * @param {Record<string, any>} previous The details that the form was created with.
 */
export function readDetails({ collected = "", collected_time = "", ...values }, previous = {}) {
  const typedTime = collected && collected_time ? `${collected}T${collected_time}` : collected;
  // An unchanged collection time keeps its seconds and time zone, which the form does not show.
  values.collected = previous.collected?.slice(0, 16) === typedTime ? previous.collected : typedTime;
  for (const name of Object.keys(workspace.count_units)) {
    const unit = values[`${name}_unit`];
    if (unit && values[name].trim()) values[name] += ` ${unit}`;
    delete values[`${name}_unit`];
  }
  // The server keeps a count of unknown unit while `wbc` is blank, and deletes it if `wbc_without_unit` is.
  if (previous.wbc_without_unit && !values.wbc.trim()) values.wbc_without_unit = "";
  else if (values.wbc === String(previous.wbc_without_unit)) values.wbc = "";
  return values;
}
