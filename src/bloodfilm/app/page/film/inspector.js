// The panel for the white cell under the cursor.
import { createButton, createElement, renderIfChanged, setChildren } from "../dom.js";
import { getJson } from "../server.js";
import { formatCount, formatLabel, formatPercent, joinParts } from "../format.js";
import { createButtonGroup, createEditSelect } from "./controls.js";
import {
  getCellLabel,
  isPossibleBlast,
  listAttributeNames,
  listReportCellIds,
  setAttribute,
  setSubtype,
} from "./corrections.js";
import { showDuplicatesDialog } from "./duplicates.js";
import { createCellImage } from "./images.js";

const FETCH_DELAY_MS = 40;
const BUSY_FETCH_DELAY_MS = 300; // rendering the attribute lists would delay the next key, or an edit's response

export class Inspector {
  #film;
  #selection;
  #cell = null;
  #description = null; // the response of `describe_cell`, which may still be for the previous cell
  #requestKey = "";
  #fetchTimer;
  #requestedAtMs = -Infinity;
  #isFetching = false;
  #image = createElement("div.portrait");
  #heading = createElement("div");
  #sentence = createElement("p.sentence", { id: "sentence" });
  #reasoning = createElement("div.stack.close.soft", { id: "reasoning" });
  #attributes = createElement("div.attributes", { id: "attributes" });
  #measurements = createElement("dl.facts");
  #reportButton;
  #acceptButton;

  constructor(film, selection, commands, signal) {
    this.#film = film;
    this.#selection = selection;
    this.#reportButton = createButton("On report", commands.toggleReportCell, { shortcut: "H" });
    this.#acceptButton = createButton("Accept", commands.acceptAttributes, {
      shortcut: "C",
      title: "Confirm all the attributes of the selected cells",
    });
    this.#image.addEventListener("click", commands.showCloseup);
    const tools = createButtonGroup(
      "div.tool-grid",
      { "aria-label": "Tools" },
      createButton("Larger", commands.showCloseup, { shortcut: "D" }),
      createButton("Field", commands.showField, { shortcut: "F" }),
      createButton("Similar", commands.toggleSimilar, { shortcut: "V" }),
      createButton("Outlines", commands.toggleOutlines, { shortcut: "O" }),
      this.#reportButton,
      this.#acceptButton,
      createButton("Evidence", commands.pinEvidence, { shortcut: ";", title: "Pin the selected cells to a finding" }),
      createButton("Infected", commands.markInfected, { shortcut: "Y", title: "This is a red cell with a parasite" }),
    );
    const parts = [
      this.#image,
      this.#heading,
      tools,
      this.#sentence,
      this.#attributes,
      this.#reasoning,
      this.#measurements,
    ];
    const body = createElement("div.stack.close", parts);
    this.node = createElement("section.side.inspector", { "aria-label": "This cell", tabindex: 0 }, body);
    signal.addEventListener("abort", () => clearTimeout(this.#fetchTimer));
  }

  /** Whether the displayed attributes belong to the cell under the cursor. */
  get isLoaded() {
    return Boolean(this.#cell) && this.#description?.id === this.#cell.id;
  }

  show(cell, selectedCount) {
    const film = this.#film;
    this.#cell = cell;
    this.node.firstChild.hidden = !cell;
    if (!cell) return;
    renderIfChanged(this.#image, cell.id, () => createCellImage(film, cell));
    const dependencies = [cell, selectedCount, this.#description?.duplicate_count, this.isLoaded];
    renderIfChanged(this.#heading, dependencies, () => this.#createHeading(cell, selectedCount));
    this.#reportButton.ariaPressed = listReportCellIds(film).includes(cell.id);
    this.#reportButton.disabled = this.#acceptButton.disabled = film.isSealed;
    this.#renderDescription();
    const requestKey = `${cell.id} ${film.version}`;
    if (requestKey === this.#requestKey) return;
    const isMovingFast =
      !this.#requestKey.startsWith(cell.id) && performance.now() - this.#requestedAtMs < BUSY_FETCH_DELAY_MS;
    const delayMs = isMovingFast || film.hasUnsavedEdits ? BUSY_FETCH_DELAY_MS : FETCH_DELAY_MS;
    this.#requestKey = requestKey;
    this.#requestedAtMs = performance.now();
    clearTimeout(this.#fetchTimer);
    this.#fetchTimer = setTimeout(() => this.#fetchDescription(), delayMs);
  }

  /** At most one request is in flight, since each can make the server conclude the film again. */
  async #fetchDescription() {
    if (this.#isFetching || !this.#cell) return;
    const [{ id }, requestKey] = [this.#cell, this.#requestKey];
    this.#isFetching = true;
    const description = await getJson("describe_cell", { specimen: this.#film.id, cell_id: id }).catch(() => null);
    this.#isFetching = false;
    if (requestKey !== this.#requestKey) this.#fetchDescription();
    else if (!description) this.#requestKey = "";
    if (!description || id !== this.#cell?.id) return;
    this.#description = description;
    this.show(this.#cell, this.#selection.targets.length);
  }

  #createHeading(cell, selectedCount) {
    const film = this.#film;
    const guess =
      cell.best_guess &&
      `The model: ${film.getLabel(cell.best_guess).toLowerCase()}, ${formatPercent(cell.confidence)}`;
    const isSuggested = !cell.reviewed && cell.suggestion && cell.suggestion !== cell.best_guess;
    const suggestion = isSuggested && `From your decisions: ${film.getLabel(cell.suggestion).toLowerCase()}`;
    const duplicateCount = this.isLoaded ? this.#description.duplicate_count : 0;
    const selectionNote = selectedCount > 1 && createElement("small", `${selectedCount} selected`);
    const showDuplicates = () => showDuplicatesDialog(film, cell.id);
    return [
      createElement("h2", { class: isPossibleBlast(cell) && "problem" }, getCellLabel(film, cell), selectionNote),
      createElement(
        "p.soft",
        { id: "why" },
        joinParts(!isPossibleBlast(cell) && formatLabel(cell.reason), guess, suggestion),
      ),
      duplicateCount > 0 &&
        createButton(`Seen in ${formatCount(duplicateCount, "other image")}`, showDuplicates, { kind: "plain link" }),
    ];
  }

  /** `edit(cells, value)` is called only while the control shows the cell under the cursor. */
  #createControl(name, values, edit) {
    const film = this.#film;
    const value = this.#cell[name] ?? this.#description.attributes[name] ?? "";
    const formatValue = (option) => (name === "subtype" ? film.getLabel(option).toLowerCase() : option) || "none";
    const options = (values.includes(value) ? values : [value, ...values]).map(
      (option) => new Option(formatValue(option), option),
    );
    const onChange = (newValue) => this.isLoaded && edit(this.#selection.targets, newValue);
    const control = createEditSelect({ name, "data-key": name, disabled: film.isSealed }, options, value, onChange);
    const isAsked = film.listOpenQuestions(this.#cell).includes(name);
    const isEdited = this.#cell.edited_fields.split(" ").includes(name);
    return createElement(
      "label",
      { class: isAsked ? "asked" : isEdited && "edited" },
      createElement("span", film.getShortLabel(name)),
      control,
    );
  }

  #createControls() {
    const film = this.#film;
    const type = this.#cell.cell_type;
    const subtypes = film.catalog.white.choices.find(({ name }) => name === type)?.subtypes ?? [];
    const hasSubtypes = subtypes.length > 0 && !isPossibleBlast(this.#cell);
    return [
      hasSubtypes && this.#createControl("subtype", subtypes, (cells, value) => setSubtype(film, cells, type, value)),
      listAttributeNames(film).map((name) =>
        this.#createControl(name, film.about.choices[name], (cells, value) => setAttribute(film, cells, name, value)),
      ),
    ];
  }

  #renderDescription() {
    for (const node of [this.#sentence, this.#attributes, this.#reasoning, this.#measurements])
      node.classList.toggle("waiting", !this.isLoaded);
    if (!this.isLoaded) return;
    const { sentence, extrapolated, attributes, measurements } = this.#description;
    this.#sentence.textContent = sentence + (extrapolated ? " (Extrapolated from the mature types.)" : "");
    // `unsaved` is left out, so that the server's response does not replace a list that has just been opened.
    const { id, cell_type, subtype, possible_blast } = this.#cell;
    const values = listAttributeNames(this.#film).map((name) => this.#cell[name] ?? attributes[name]);
    const dependencies = [
      id,
      cell_type,
      subtype,
      possible_blast,
      this.#cell.edited_fields.trim(),
      values,
      this.#film.isSealed,
    ];
    renderIfChanged(this.#attributes, dependencies, () => this.#createControls());
    const { reasons, attributes_disagree } = this.#description;
    renderIfChanged(this.#reasoning, [reasons], () =>
      reasons.map((text, index) =>
        createElement("p", attributes_disagree && !index ? createElement("strong", text) : text),
      ),
    );
    const rows = Object.entries(measurements)
      .filter(([, value]) => value !== null)
      .map(([label, value]) => [createElement("dt", label), createElement("dd", `${+value.toFixed(2)}`)]);
    setChildren(this.#measurements, rows);
  }

  focus() {
    (this.#attributes.querySelector(".asked select") ?? this.#attributes.querySelector("select"))?.focus();
  }
}
