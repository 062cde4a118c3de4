// The entry point, and the router from the URL's fragment to a screen.
import { closeDialogs } from "./dialogs.js";
import { createElement, runAction, setChildren, showToast } from "./dom.js";
import { createFilmScreen } from "./film/screen.js";
import { createLabScreen } from "./lab/screen.js";
import { resumeOutbox } from "./outbox.js";
import { createReferralsScreen } from "./referrals.js";
import { loadWorkspace, workspace } from "./server.js";
import { watchSession } from "./session.js";
import { createWorklistScreen } from "./worklist.js";

/** @typedef {{node: any, open?: (...parts: string[]) => void, onKey?: (event: KeyboardEvent) => void}} Screen */

/** @type {{key: string | null, controller: AbortController, screen?: Screen, hash?: string}} */
let current = { key: null, controller: new AbortController() };

/**
 * @param {AbortSignal} signal Aborts the screen's polling and listeners when it is replaced.
 * @returns {Screen}
 */
function createScreen(kind, id, signal) {
  if (kind === "film" && id) return createFilmScreen(id, signal);
  if (kind === "referred" && workspace.account) return createReferralsScreen(signal);
  return kind === "lab" ? createLabScreen(id, signal) : createWorklistScreen(signal);
}

function renderRoute() {
  const [kind = "", id = "", ...parts] = location.hash.split("/").slice(1);
  const key = `${kind}/${id}`;
  if (key !== current.key) {
    // The previous screen is removed synchronously, so that no key press can edit a patient who is no longer shown.
    current.controller.abort();
    closeDialogs();
    showToast("");
    const controller = new AbortController();
    current = { key, controller, screen: createScreen(kind, id, controller.signal) };
    setChildren(document.getElementById("screen"), current.screen.node);
  }
  current.hash = location.hash;
  current.screen.open?.(...parts);
}

/** @param {KeyboardEvent} event */
function handleKeyDown(event) {
  // A keydown event can precede the hashchange event of a navigation.
  if (current.hash !== location.hash) renderRoute();
  else if (!document.querySelector("dialog[open], .menu:popover-open")) current.screen.onKey?.(event);
}

async function startApp() {
  watchSession();
  await loadWorkspace();
  resumeOutbox();
  if (!location.hash && workspace.only_specimen) history.replaceState(null, "", `#/film/${workspace.only_specimen}`);
  addEventListener("hashchange", () => current.hash !== location.hash && renderRoute());
  document.addEventListener("keydown", handleKeyDown);
  // By default, the browser navigates to a file that is dropped outside a drop target.
  for (const type of ["dragover", "drop"]) addEventListener(type, (event) => event.preventDefault());
  renderRoute();
}

await runAction(startApp);
if (!current.screen)
  setChildren(
    document.getElementById("screen"),
    createElement("main.empty", createElement("h1", "bloodfilm could not open this workspace")),
  );
