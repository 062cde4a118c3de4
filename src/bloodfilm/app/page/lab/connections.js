// The parts that the settings for delivery, the analyser and backups share.
import { showFormError } from "../dialogs.js";
import { createButton, createElement, renderIfChanged, setChildren, showToast, startPolling } from "../dom.js";
import { getJson, postJson } from "../server.js";

const POLL_MS = 1500;

export const createInput = (name, value, attributes = {}) =>
  createElement("input", { name, value, spellcheck: "false", ...attributes });

/**
 * Creates a form that stays on the page. Each of `actions` is [label, handler], and the first is the default. A handler
 * takes the form's values, and resolves to the text of a toast.
 * @param {[string, (values: any) => Promise<string>][]} actions
 */
export function createSettingsForm(content, actions) {
  const errorOutput = createElement("p.problem", { role: "alert" });
  const buttons = actions.map(([label], index) => createElement(index ? "button" : "button.primary", label));

  async function handleSubmit(event) {
    event.preventDefault();
    const [, handler] = actions[Math.max(0, buttons.indexOf(event.submitter))];
    const entries = [...new FormData(form)].map(([name, value]) => [name, `${value}`.trim()]);
    setChildren(errorOutput);
    showToast("");
    for (const button of buttons) button.disabled = true;
    try {
      showToast(await handler(Object.fromEntries(entries)));
    } catch (error) {
      showFormError(form, errorOutput, error);
    } finally {
      for (const button of buttons) button.disabled = false;
    }
  }

  const attributes = { onsubmit: handleSubmit, autocomplete: "off" };
  const form = createElement(
    "form.card.stack",
    attributes,
    content,
    errorOutput,
    createElement("div.actions", buttons),
  );
  return form;
}

/**
 * Creates a section with a form, which is built once, and a status below it, which follows the server.
 * @param {AbortSignal} signal
 * @param {(state: any, post: Function) => unknown} createForm
 * @param {(state: any, post: Function) => unknown} createStatus
 */
export async function createConnectionSection(signal, createForm, createStatus) {
  const pausedNotice = createElement("div.stack");
  const status = createElement("div.stack");
  const post = (route, body) => postJson(route, body).then(refresh);

  const createPausedNotice = () =>
    createElement(
      "p.notice.warning",
      "This workspace was moved, copied or restored, so delivery, the analyser and backups are paused. " +
        "Resume only if the original is no longer in use.",
      createButton("Resume", () => post("resume_connections")),
    );

  async function refresh() {
    const state = await getJson("get_connections");
    renderIfChanged(pausedNotice, state.is_paused, () => state.is_paused && createPausedNotice());
    renderIfChanged(status, state, () => createStatus(state, post));
    return state;
  }

  const form = createForm(await refresh(), post);
  startPolling(refresh, () => POLL_MS, signal);
  return [pausedNotice, form, status];
}
