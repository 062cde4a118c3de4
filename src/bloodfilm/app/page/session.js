// Under `bloodfilm serve`: the sign-in form, the idle timeout's renewal, and the account's menu.
import { createMenu, showFormDialog, showFormError } from "./dialogs.js";
import { createElement, createField } from "./dom.js";
import { flushOutbox } from "./outbox.js";
import { ApiError, postJson, setSignInHandler, workspace } from "./server.js";

const RENEWAL_INTERVAL_MS = 120_000;
let renewedAt = 0;

export const createPasswordField = (label, name, autocomplete, hint = "") =>
  createField(label, createElement("input", { type: "password", name, required: true, autocomplete }), hint);
export const createNewPasswordField = (label, name) =>
  createPasswordField(label, name, "new-password", "12 characters or more. Several unrelated words make a good one.");

/** Hides the page until its account has signed in again. Any other account gets a new page. */
function promptSignIn() {
  const { promise, resolve } = Promise.withResolvers();
  const errorOutput = createElement("p.problem", { role: "alert" });
  const previousTitle = document.title;

  async function signIn() {
    const { username } = await postJson("sign_in", Object.fromEntries(new FormData(form)));
    if (workspace.account && workspace.account.username !== username) return location.replace("/");
    dialog.remove();
    document.body.classList.remove("signed-out");
    document.title = previousTitle;
    resolve(undefined);
  }

  function onsubmit(event) {
    event.preventDefault();
    signIn().catch((error) => showFormError(form, errorOutput, error));
  }

  const usernameAttributes = { name: "username", required: true, autocomplete: "username", autocapitalize: "none" };
  const form = createElement(
    "form.stack",
    { onsubmit },
    workspace.account && createElement("p.soft", "You have been signed out. Your changes are kept."),
    createField("Username", createElement("input", usernameAttributes)),
    createPasswordField("Password", "password", "current-password"),
    errorOutput,
    createElement("button.primary", "Sign in"),
  );
  const dialog = createElement(
    "dialog.sign-in",
    { "aria-label": "Sign in", closedby: "none", onclose: () => dialog.isConnected && dialog.showModal() },
    createElement("h2", "Sign in to bloodfilm"),
    form,
  );
  document.title = "Sign in · bloodfilm";
  document.body.classList.add("signed-out");
  document.body.append(dialog);
  dialog.showModal();
  return promise;
}

function renewSession() {
  if (!workspace.account || document.querySelector(".sign-in") || Date.now() - renewedAt < RENEWAL_INTERVAL_MS) return;
  renewedAt = Date.now();
  postJson("renew_session").catch(() => (renewedAt = 0));
}

export function watchSession() {
  setSignInHandler(promptSignIn);
  for (const type of ["keydown", "pointerdown", "wheel"]) addEventListener(type, renewSession, { passive: true });
}

async function signOut() {
  if (!(await flushOutbox())) throw new ApiError("Some changes are not saved yet. Sign out when they are.");
  await postJson("sign_out");
  location.replace("/");
}

function showPasswordDialog() {
  const content = [
    createElement("p", "You will be signed out on every computer."),
    createPasswordField("Present password", "old_password", "current-password"),
    createNewPasswordField("New password", "new_password"),
    createPasswordField("New password again", "repeated_password", "new-password"),
  ];
  return showFormDialog("Change your password", content, "Change it", async (values) => {
    if (values.new_password !== values.repeated_password)
      throw new ApiError("The two new passwords differ.", false, "repeated_password");
    await postJson("change_password", values);
    location.replace("/");
  });
}

export function createAccountMenu() {
  const entries = [
    ["Change password…", showPasswordDialog],
    ["Sign out", signOut],
  ];
  return createElement("span.account", createMenu(workspace.account.name, entries));
}
