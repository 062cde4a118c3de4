// The administrator's sections: the staff's accounts, and the flags that need a second signature.
import { showFormDialog } from "../dialogs.js";
import { createButton, createElement, createField, createSelect, createTable } from "../dom.js";
import { runAction, setChildren, showToast } from "../dom.js";
import { formatLabel } from "../format.js";
import { getJson, postJson } from "../server.js";
import { createNewPasswordField } from "../session.js";

const ROLE_OPTIONS = ["scientist", "haematologist", "administrator"].map((role) => [role, formatLabel(role)]);

const createRoleField = (role) => createField("Role", createSelect({ name: "role" }, ROLE_OPTIONS, role));

export async function createAccountsSection() {
  const node = createElement("div.card.stack");
  const postChange = (route, values) => postJson(route, values).then(render);

  function showAddDialog() {
    const content = [
      createField("Full name", createElement("input", { name: "name", required: true }), "As it stands on reports."),
      createField("Username", createElement("input", { name: "username", required: true })),
      createRoleField("scientist"),
      createNewPasswordField("First password", "password"),
    ];
    return showFormDialog("Add an account", content, "Add", (values) => postChange("add_account", values));
  }

  function createRow({ username, name, role, is_disabled }) {
    const createEditButton = (label, route, createContent) =>
      createButton(`${label}…`, () =>
        showFormDialog(`${label} of ${name}`, createContent(), "Save", (values) =>
          postChange(route, { ...values, username }),
        ),
      );
    const actions = createElement(
      "div.actions",
      createEditButton("Role", "update_account", () => createRoleField(role)),
      createEditButton("Password", "reset_password", () => createNewPasswordField("New password", "password")),
      createButton(is_disabled ? "Enable" : "Disable", () =>
        postChange("update_account", { username, is_disabled: !is_disabled }),
      ),
    );
    const cells = [name, username, formatLabel(role) + (is_disabled ? ", disabled" : ""), actions];
    return createElement(
      "tr",
      cells.map((cell) => createElement("td", cell)),
    );
  }

  async function render() {
    const rows = (await getJson("list_accounts")).map(createRow);
    setChildren(
      node,
      createTable("table.plain", ["Name", "Username", "Role", ""], rows),
      createElement("div.actions", createButton("Add an account…", showAddDialog, { kind: "primary" })),
    );
  }

  await render();
  return node;
}

export async function createSecondSignatureSection() {
  const settings = await getJson("get_second_signature_settings");
  let base = settings.flag_codes;
  const createOption = ([code, label]) =>
    createElement(
      "label.check",
      createElement("input", { type: "checkbox", name: "code", value: code, checked: base.includes(code) }),
      label,
    );

  async function saveCodes() {
    const flagCodes = new FormData(form).getAll("code");
    await postJson("set_second_signature_codes", { flag_codes: flagCodes, base });
    base = flagCodes;
    showToast("Saved.");
  }

  function onsubmit(event) {
    event.preventDefault();
    runAction(saveCodes);
  }

  const form = createElement(
    "form.card.stack",
    { onsubmit },
    createElement("p", "A report with a ticked flag needs two people's signatures, one of them a haematologist's."),
    createElement("div.details", Object.entries(settings.labels).map(createOption)),
    createElement("div.actions", createElement("button.primary", "Save")),
  );
  return form;
}
