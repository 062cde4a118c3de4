// DOM construction and event helpers. User text is inserted only as text nodes and attribute values.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "g", "path", "rect", "image", "title"]);
const TOAST_DURATION_MS = 7000;
const renderKeys = new WeakMap(); // by node: the serialized dependencies of its last render
let toastTimer;

const flattenChildren = (children) =>
  children.flat(Infinity).filter((child) => ![null, undefined, false, ""].includes(child));

/**
 * Creates an element, as in `createElement("p.note.soft", { onclick }, "text")`.
 * @param {string} selector The tag, followed by its classes.
 * @param {...any} rest Optional attributes, then children. False and nullish values are skipped in both.
 * @returns {any}
 */
export function createElement(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag) ? document.createElementNS(SVG_NAMESPACE, tag) : document.createElement(tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value === null || value === undefined) continue;
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "colour") node.style.setProperty("--colour", value);
    else node.setAttribute(name, value === true ? "" : value);
  }
  node.classList.add(...classes);
  node.append(...flattenChildren(rest));
  return node;
}

/** Replaces a node's children. Focus moves to the new child that has the focused control's `data-key`. */
export function setChildren(node, ...children) {
  const focusedKey = node.contains(document.activeElement) && document.activeElement.getAttribute("data-key");
  node.replaceChildren(...flattenChildren(children));
  if (focusedKey) node.querySelector(`[data-key="${CSS.escape(focusedKey)}"]`)?.focus();
  return node;
}

/** Sets a node's text. An unchanged text causes no layout. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Renders `build()` into `node` only if `dependencies` changed, so that no button is replaced during a click. */
export function renderIfChanged(node, dependencies, build) {
  const renderKey = JSON.stringify([dependencies]);
  if (renderKeys.get(node) === renderKey) return;
  renderKeys.set(node, renderKey);
  setChildren(node, build());
}

/** Forces the next `renderIfChanged` on `node` to render. */
export const invalidateRender = (node) => renderKeys.delete(node);

export const createKeyHint = (name) => createElement("kbd", { "aria-hidden": "true" }, name);

/**
 * Creates a button that acts once for a double click or a held key, unless it is `repeatable`.
 * @param {any} label
 * @param {(event: MouseEvent) => any} action
 * @param {{kind?: string, shortcut?: string, repeatable?: boolean, [attribute: string]: any}} [options]
 */
export function createButton(label, action, { kind = "", shortcut, repeatable = false, ...attributes } = {}) {
  function onclick(event) {
    // After a pointer click, a later Enter or Space is meant for the screen and must not repeat the action.
    if (event.detail > 0 && document.activeElement === node && !node.closest("dialog, form")) node.blur();
    if (event.detail <= 1 || repeatable) runAction(() => action(event));
  }
  function onkeydown(event) {
    if (event.repeat && event.key === "Enter" && !repeatable) event.preventDefault();
  }
  const allAttributes = { type: "button", onclick, onkeydown, "aria-keyshortcuts": shortcut, ...attributes };
  const node = createElement("button", allAttributes, label, shortcut && createKeyHint(shortcut));
  if (kind) node.classList.add(...kind.split(" "));
  return node;
}

export const createField = (text, control, hint) =>
  createElement("label.field", createElement("span", text), control, hint && createElement("small", hint));

/** Creates a `select` from `options`, each of which is [value, text]. */
export function createSelect(attributes, options, selectedValue) {
  const optionNodes = options.map(([value, text]) => new Option(text, value));
  const node = createElement("select", attributes, optionNodes);
  if (selectedValue !== undefined) node.value = selectedValue;
  return node;
}

export const createDot = (colour) => createElement("span.dot", { colour });

export function createTable(selector, headings, rows) {
  const cells = headings.map((text) => (text ? createElement("th", { scope: "col" }, text) : createElement("td")));
  return createElement(selector, createElement("thead", createElement("tr", cells)), createElement("tbody", rows));
}

export function showToast(text, ...buttons) {
  const toast = document.getElementById("toast");
  setChildren(toast, text && createElement("p", createElement("span", text), buttons));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => toast.replaceChildren(), TOAST_DURATION_MS * (1 + buttons.length));
}

/** Runs a user action, and shows a user-facing error as a toast. Other errors are rethrown. */
export async function runAction(action) {
  try {
    return await action();
  } catch (error) {
    if (!error.isUserFacing) throw error;
    showToast(error.message);
  }
}

export const sleep = (durationMs) => new Promise((resolve) => setTimeout(resolve, durationMs));

/** Calls `action` at intervals, never concurrently, while the page is visible and until `signal` aborts. */
export async function startPolling(action, getIntervalMs, signal) {
  while (!signal.aborted) {
    await sleep(getIntervalMs());
    if (signal.aborted || document.hidden) continue;
    await action().catch((error) => error.isUserFacing || reportError(error));
  }
}

/** Routes synchronously. The browser's own `hashchange` event may arrive after the next key press. */
export function navigateTo(hash) {
  location.hash = hash;
  dispatchEvent(new Event("hashchange"));
}

/** Calls `render` now, and on each of `eventNames` from `target` until `signal` aborts. */
export function subscribe(target, eventNames, signal, render) {
  for (const name of eventNames) target.addEventListener(name, render, { signal });
  render();
}
