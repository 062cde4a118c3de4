// Controls for the reviewer's statements about the whole film. The server validates and applies each.
import { showFormDialog } from "../dialogs.js";
import { createButton, createElement, createField, runAction, showToast } from "../dom.js";
import { formatLabel } from "../format.js";
import { createEditSelect } from "./controls.js";

/** Returns the displayed value of the film-level `field`, with any unsaved edit, and a function that sets it. */
function bindFilmValue(film, field, savedValue) {
  const id = `film ${field}`;
  const { value } = film.applyPatch({ id, value: savedValue });
  function setValue(newValue) {
    const label = `the ${field.replaceAll("_", " ")}`;
    const options = { previous: { [id]: { value } } };
    film.edit("set_film_value", { field, value: newValue }, label, { [id]: { value: newValue } }, options);
  }
  return { value, setValue, attributes: { "data-key": id, disabled: film.isSealed } };
}

/** @param {string[][]} options Each is [value, text]. */
export function createFilmSelect(film, field, savedValue, label, options) {
  const { value, setValue, attributes } = bindFilmValue(film, field, savedValue);
  const optionNodes = options.map(([optionValue, text]) => new Option(text, optionValue));
  return createField(label, createEditSelect(attributes, optionNodes, value, setValue));
}

/** Creates a checkbox for each of `labels`, which are by value. The field holds the checked values. */
export function createFilmCheckboxes(film, field, savedValues, labels) {
  const { attributes } = bindFilmValue(film, field, "");
  const bindLatest = () => bindFilmValue(film, field, savedValues.join(" "));
  return Object.entries(labels).map(([name, label]) => {
    function onchange({ target }) {
      const { value, setValue } = bindLatest();
      const otherNames = value.split(" ").filter((other) => other && other !== name);
      runAction(() => setValue([...otherNames, ...(target.checked ? [name] : [])].join(" ")));
    }
    const checked = bindLatest().value.split(" ").includes(name);
    const dataKey = `${attributes["data-key"]} ${name}`;
    const input = createElement("input", { ...attributes, "data-key": dataKey, type: "checkbox", checked, onchange });
    return createElement("label.check", input, formatLabel(label));
  });
}

/** An invalid number is refused at once, so it is sent without being queued. */
export function createFilmNumberField(film, field, savedValue, label) {
  const input = createElement("input", {
    ...bindFilmValue(film, field, "").attributes,
    inputmode: "decimal",
    value: savedValue,
    onkeydown: ({ key }) => key === "Escape" && input.blur(),
    onchange: () =>
      runAction(() =>
        film.editNow("set_film_value", { field, value: input.value }).catch((error) => {
          input.value = savedValue ?? "";
          throw error;
        }),
      ),
  });
  return createField(label, input);
}

export const createPurposeSelect = (film) =>
  createFilmSelect(film, "purpose", film.about.report.purpose, "This film is for", [
    ["", "A patient"],
    ["research", "Research"],
    ["teaching", "Teaching"],
  ]);

/** Creates a row for each urgent flag, with buttons that accept and reject it. */
export function createFlagReviews(film) {
  return film.about.report.flag_reviews.map(({ flag, decision, basis }) => {
    const createDecisionButton = (label, value) =>
      createButton(label, () => film.editNow("review_flag", { code: flag.code, decision: value, basis }), {
        "aria-pressed": String(decision === value),
        "data-key": `${flag.code} ${value}`,
      });
    return createElement(
      "div.flag-review",
      { role: "group", "aria-label": flag.text, class: decision || "undecided" },
      createElement("p", flag.text),
      createDecisionButton("Accept", "accepted"),
      createDecisionButton("Reject", "rejected"),
    );
  });
}

/** Asks first if the cell may be a blast, since it leaves the differential. */
export async function markWhiteCellInfected(film, cell) {
  film.checkEditable();
  const save = () => film.editNow("mark_white_cell_infected", { cell_id: cell.id });
  const warning = createElement("p", "This cell is a blast or a possible blast. It will leave the white-cell count.");
  if (!cell.possible_blast && cell.cell_type !== "blast") await save();
  else if (!(await showFormDialog("Mark it as an infected red cell?", warning, "Mark as infected", save))) return;
  showToast("Counted as an infected red cell, and dropped from the white cells.");
}
