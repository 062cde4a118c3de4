// The editor for flag rules, red-cell grades and film limits. Field labels come from the server, which also uses them
// in its error messages.
import { showFormDialog, showFormError } from "../dialogs.js";
import { createButton, createElement, createField, createSelect, createTable, setChildren, showToast } from "../dom.js";
import { ApiError, getJson, postJson, workspace } from "../server.js";
import { formatLabel } from "../format.js";

const UNIT_OPTIONS = [
  ["", "per 100 white cells"],
  ["absolute", "× 10⁹/L"],
];
const LEVEL_OPTIONS = [
  ["note", "Note"],
  ["alert", "Alert"],
];

/**
 * Creates an input that writes to `record[setting]` on each change.
 * @param {Record<string, any>} attributes `name` is the `field` of the server's errors.
 */
function createNumberInput(record, setting, attributes = {}) {
  function oninput({ target }) {
    const text = target.value.trim();
    const value = Number(/^\d+,\d{1,2}$/.test(text) ? text.replace(",", ".") : text);
    record[setting] = text === "" ? null : Number.isFinite(value) ? value : text;
    target.setCustomValidity(typeof record[setting] === "string" ? "Type a number, such as 1.5" : "");
  }
  return createElement("input.number", { value: record[setting] ?? "", inputmode: "decimal", oninput, ...attributes });
}

function createNumberCell(record, setting, rowKey, rowLabel, labels) {
  const attributes = { name: `${rowKey}.${setting}`, "aria-label": `${rowLabel}: ${labels[setting]}` };
  return createElement("td", createNumberInput(record, setting, attributes));
}

function createFlagRow(rule, index, labels, getLabel, removeRule) {
  const createCell = (setting) => createNumberCell(rule, setting, `flag.${index}`, rule.text, labels);
  const enabled = createElement("input", {
    type: "checkbox",
    checked: rule.enabled,
    onchange: () => (rule.enabled = enabled.checked),
  });
  const level = createSelect(
    { "aria-label": `${rule.text}: Level`, onchange: () => (rule.level = level.value) },
    LEVEL_OPTIONS,
    rule.level,
  );
  return createElement(
    "tr",
    createElement(
      "td",
      createElement(
        "label.check",
        enabled,
        createElement("span", rule.text, createElement("small", rule.count.map(getLabel).join(" + "))),
      ),
    ),
    ["below", "above"].map(createCell),
    createElement("td.soft", UNIT_OPTIONS[Number(rule.absolute)][1]),
    ["from_age", "under_age"].map(createCell),
    createElement("td", level),
    createElement("td", createButton("✕", removeRule, { kind: "quiet", "aria-label": `Remove the rule ${rule.text}` })),
  );
}

function createGradeRow(rule, index, labels, finding) {
  return createElement(
    "tr",
    createElement("td", finding),
    Object.keys(labels).map((setting) => createNumberCell(rule, setting, `grade.${index}`, finding, labels)),
  );
}

/** @param {string[][]} typeOptions Each is [cell type, label]. */
function promptForRule(typeOptions, labels, addRule) {
  const rule = { enabled: true, level: "alert", above: null, below: null };
  const fields = [
    createField(
      "What the report says",
      createElement("input", {
        name: "text",
        required: true,
        maxlength: workspace.limits.name_length,
        autofocus: true,
      }),
    ),
    createField("Cells to count", createSelect({ name: "type" }, typeOptions)),
    createField("Unit", createSelect({ name: "unit" }, UNIT_OPTIONS)),
    createElement(
      "div.pair",
      ["below", "above"].map((setting) => createField(labels[setting], createNumberInput(rule, setting))),
    ),
  ];
  return showFormDialog("Add a flag rule", fields, "Add", ({ text, type, unit }) => {
    if (rule.above === null && rule.below === null)
      throw new ApiError("Give a limit below or above which the flag rises.");
    return addRule({ ...rule, text, count: [type], absolute: Boolean(unit) });
  });
}

export async function createRulesSection() {
  const form = createElement("form.stack", { onsubmit: (event) => (event.preventDefault(), submitRules(draft)) });
  const errorOutput = createElement("p.problem", { role: "alert" });
  let stored; // the response of `get_rules` that `draft` is based on
  let draft;

  function setStored(response) {
    stored = response;
    draft = structuredClone(stored.rules);
    render();
  }

  const reloadRules = async () => setStored(await getJson("get_rules"));

  /** Saves `rules`, unless the stored rules have changed since `baseRevision`. */
  async function saveRules(rules, baseRevision = stored.revision) {
    const previousRules = stored.rules;
    setStored(await postJson("set_rules", { rules, base_revision: baseRevision }));
    const { revision } = stored;
    showToast(
      "The rules are saved. They apply to every film that is not signed.",
      createButton("Undo", () => submitRules(previousRules, revision)),
    );
  }

  async function submitRules(rules, baseRevision) {
    try {
      await saveRules(rules, baseRevision);
    } catch (error) {
      showToast("");
      showFormError(form, errorOutput, error);
      if (error.field === "base_revision") errorOutput.append(" ", createButton("Load the current rules", reloadRules));
    }
  }

  function render() {
    const { labels, finding_labels, defaults, cell_types } = stored;
    const getLabel = (name) => finding_labels[name] ?? formatLabel(name);
    const typeOptions = cell_types.map((type) => [type, getLabel(type)]);
    const removeRule = (index) => () => submitRules({ ...draft, flag: draft.flag.toSpliced(index, 1) });
    const addRule = (rule) => saveRules({ ...draft, flag: [...draft.flag, rule] });
    const flagHeadings = [
      "Flag",
      labels.flag.below,
      labels.flag.above,
      "Unit",
      labels.flag.from_age,
      labels.flag.under_age,
      "Level",
      "",
    ];
    const splitBands = createElement("input", {
      type: "checkbox",
      checked: draft.split_bands,
      onchange: () => (draft.split_bands = splitBands.checked),
    });
    const createFilmField = ([setting, label]) =>
      createField(
        label,
        createNumberInput(draft.film, setting, { name: `film.${setting}`, required: setting !== "suspect_from" }),
      );
    setChildren(errorOutput);
    setChildren(
      form,
      createElement(
        "p",
        "The blast alert has no rule, and cannot be switched off. A signed film keeps the rules that it was signed with.",
      ),
      createElement(
        "div.card.stack",
        createElement("h2", "White cells"),
        createTable(
          "table.plain",
          flagHeadings,
          draft.flag.map((rule, index) => createFlagRow(rule, index, labels.flag, getLabel, removeRule(index))),
        ),
        createElement(
          "small",
          "Ages are in years. Without them, a rule on a mature type is for adults, and any other is for all ages.",
        ),
        createElement("label.check", splitBands, "Report band and segmented neutrophils apart"),
        createElement(
          "div.actions",
          createButton("Add a rule", () => promptForRule(typeOptions, labels.flag, addRule)),
        ),
      ),
      createElement(
        "div.card.stack",
        createElement("h2", "Grades, as a percentage of the cells assessed"),
        createTable(
          "table.plain",
          ["Finding", ...Object.values(labels.grade)],
          draft.grade.map((rule, index) => createGradeRow(rule, index, labels.grade, getLabel(rule.finding))),
        ),
      ),
      createElement(
        "div.card.stack",
        createElement("h2", "Red cells, platelets and parasites"),
        createElement("div.details", Object.entries(labels.film).map(createFilmField)),
      ),
      createElement(
        "div.actions.sticky",
        createElement("button.primary", "Save the rules"),
        createButton("Go back to the defaults", () => submitRules({ ...defaults, split_bands: draft.split_bands })),
        errorOutput,
      ),
    );
  }

  await reloadRules();
  return form;
}
