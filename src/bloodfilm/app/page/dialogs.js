// Modal dialogs, form errors and popover menus.
import { createButton, createElement, runAction, setChildren } from "./dom.js";

/**
 * Opens a modal dialog, which removes itself from the document when it closes.
 * @param {string} selector "dialog", with any classes.
 * @param {string} heading
 * @returns {HTMLDialogElement}
 */
export function showDialog(selector, heading, ...content) {
  const closeButton = createButton("✕", () => dialog.close(), { kind: "quiet close", "aria-label": "Close" });
  const attributes = { "aria-label": heading, onclose: () => dialog.remove() };
  const dialog = createElement(selector, attributes, createElement("h2", heading), content, closeButton);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/**
 * Shows a user-facing error in `output`, and focuses the control of `form` that `error.field` names. That control
 * receives a "fielderror" event.
 * @param {HTMLFormElement} form
 * @param {HTMLElement} output
 * @param {import("./server.js").ApiError} error
 */
export function showFormError(form, output, error) {
  if (!error.isUserFacing) throw error;
  setChildren(output, error.message);
  const control = error.field && form.elements.namedItem(error.field);
  if (!(control instanceof HTMLElement)) return;
  control.ariaInvalid = "true";
  form.addEventListener("input", () => (control.ariaInvalid = null), { once: true });
  control.dispatchEvent(new Event("fielderror"));
  control.focus();
}

/**
 * Opens a form in a dialog, which stays open until `submit` succeeds or the user cancels.
 * @param {string} heading
 * @param {string} submitLabel
 * @param {(values: any) => unknown} submit Throws an `ApiError` to keep the form open.
 * @returns {Promise<boolean>} Whether the form was submitted.
 */
export function showFormDialog(heading, content, submitLabel, submit, selector = "dialog") {
  const errorOutput = createElement("p.problem", { role: "alert" });
  const submitButton = createElement("button.primary", submitLabel);
  async function handleSubmit(event) {
    event.preventDefault();
    if (submitButton.disabled) return;
    submitButton.disabled = true;
    try {
      await submit(Object.fromEntries(new FormData(form)));
      dialog.close("submitted");
    } catch (error) {
      showFormError(form, errorOutput, error);
    } finally {
      submitButton.disabled = false;
    }
  }
  const actions = createElement(
    "div.actions",
    submitButton,
    createButton("Cancel", () => dialog.close()),
  );
  const form = createElement(
    "form.stack",
    { onsubmit: handleSubmit, autocomplete: "off" },
    content,
    createElement("div.stack.close.form-footer", errorOutput, actions),
  );
  const dialog = showDialog(selector, heading, form);
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "submitted")));
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

/**
 * @param {string} label
 * @param {any[]} entries Each is [text, action].
 */
export function createMenu(label, entries) {
  const createItem = ([text, action]) =>
    createButton(text, () => {
      popover.hidePopover();
      return runAction(action);
    });
  const popover = createElement("div.menu", { popover: "auto" }, entries.map(createItem));
  const toggle = createElement("button", { type: "button" }, label);
  toggle.popoverTargetElement = popover;
  return createElement("span", toggle, popover);
}
