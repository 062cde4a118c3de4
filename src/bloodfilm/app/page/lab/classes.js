// The lab's custom cell classes, such as hairy cells.
import { showFormDialog } from "../dialogs.js";
import { createButton, createElement, createField, createTable, setChildren, showToast } from "../dom.js";
import { getJson, postJson, workspace } from "../server.js";
import { formatLabel } from "../format.js";

function createNameField(value = "") {
  const attributes = { name: "name", value, required: true, maxlength: workspace.limits.name_length, autofocus: true };
  return createField("Name", createElement("input", attributes));
}

/** @param {(values: {name: string, is_white: boolean}) => unknown} submit */
function promptForClass(submit) {
  const whiteCellOption = createElement(
    "label.check",
    createElement("input", { type: "checkbox", name: "is_white", checked: true }),
    "It is a white cell, and counts in the differential",
  );
  return showFormDialog("Add a class", [createNameField(), whiteCellOption], "Add", ({ name, is_white }) =>
    submit({ name, is_white: Boolean(is_white) }),
  );
}

/** Adds a class from a film's gallery. */
export function showClassDialog(film) {
  return promptForClass(async (values) => {
    const { name } = await postJson("add_class", values);
    await film.sync();
    const undo = () =>
      postJson("remove_class", { name })
        .then(() => film.sync())
        .then(() => showToast("Undone."));
    showToast(`Added the class ${formatLabel(name)}.`, createButton("Undo", undo));
  });
}

export async function createClassesSection() {
  const node = createElement("div.card.stack");
  const postChange = (route, values) => postJson(route, values).then(render);

  function renameClass(name) {
    const submit = (values) => postChange("rename_class", { name, new_name: values.name });
    return showFormDialog(`Rename ${formatLabel(name)}`, createNameField(formatLabel(name)), "Rename", submit);
  }

  async function removeClass({ name, is_white }) {
    await postChange("remove_class", { name });
    const undo = () => postChange("add_class", { name, is_white }).then(() => showToast("Undone."));
    showToast(`Removed the class ${formatLabel(name)}.`, createButton("Undo", undo));
  }

  const createRow = (customClass) =>
    createElement(
      "tr",
      createElement("td", formatLabel(customClass.name)),
      createElement("td", customClass.is_white ? "As a white cell" : "Outside the count"),
      createElement(
        "td",
        createElement(
          "div.actions",
          createButton("Rename", () => renameClass(customClass.name)),
          createButton("Remove", () => removeClass(customClass)),
        ),
      ),
    );

  async function render() {
    const classes = await getJson("list_classes");
    const addClass = () => promptForClass((values) => postChange("add_class", values));
    setChildren(
      node,
      createElement(
        "p",
        "Add a class for cells that bloodfilm has no name for. It gets a button in the gallery, and the keys 1 to 0.",
      ),
      classes.length > 0 && createTable("table.plain", ["Class", "Counted", ""], classes.map(createRow)),
      createElement("div.actions", createButton("Add a class", addClass, { kind: "primary" })),
    );
  }

  await render();
  return node;
}
