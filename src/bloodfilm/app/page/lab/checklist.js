// The lab's checklist: which findings it lists, and the lab's own.
import { showFormDialog } from "../dialogs.js";
import { createButton, createElement, createField, createSelect, runAction, setChildren } from "../dom.js";
import { LINEAGE_LABELS } from "../film/checklist.js";
import { getJson, postJson } from "../server.js";

export async function createChecklistSection() {
  const node = createElement("div.card.stack");
  const postChange = (route, values) => postJson(route, values).finally(render);

  function addFinding() {
    const fields = [
      createField("Name", createElement("input", { name: "label", required: true, autofocus: true })),
      createField("Cell line", createSelect({ name: "lineage" }, Object.entries(LINEAGE_LABELS))),
    ];
    return showFormDialog("Add a finding", fields, "Add", (values) => postChange("add_finding", values));
  }

  function createCheckbox({ finding, label, is_optional, is_hidden }) {
    const onchange = ({ target }) =>
      runAction(() => postChange("set_finding_hidden", { finding, is_hidden: !target.checked }));
    const attributes = { type: "checkbox", checked: !is_hidden, disabled: !is_optional, onchange, "data-key": finding };
    return createElement("label.check", createElement("input", attributes), label);
  }

  async function render() {
    const settings = Map.groupBy(await getJson("get_checklist"), (setting) => setting.lineage);
    setChildren(
      node,
      createElement(
        "p",
        "Each film lists the ticked findings. One that you untick stays on any film where it has a grade. " +
          "The red-cell and platelet findings that bloodfilm measures are always listed.",
      ),
      createElement("div.actions", createButton("Add a finding", addFinding, { kind: "primary" })),
      [...settings].map(([lineage, group]) =>
        createElement(
          "fieldset",
          createElement("legend", LINEAGE_LABELS[lineage]),
          createElement("div.details", group.map(createCheckbox)),
        ),
      ),
    );
  }

  await render();
  return node;
}
