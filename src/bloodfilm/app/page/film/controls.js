// Controls that edit a film.
import { createElement, runAction, showToast } from "../dom.js";

const GALLERY_KEYS = new Set(["ArrowLeft", "ArrowRight", "PageUp", "PageDown", "Home", "End"]);
const OPENING_KEYS = new Set(["ArrowUp", "ArrowDown", "Enter", " "]);

/**
 * Creates a `select` whose value changes only by a choice in its open list. A closed native one changes on any arrow
 * or letter key, each of which would be an edit.
 * @param {object} attributes
 * @param {any[]} options The `option` and `optgroup` elements.
 * @param {string} value
 * @param {(value: string) => void} onChange
 */
export function createEditSelect(attributes, options, value, onChange) {
  let isKeyboardDriven = false;

  function onkeydown(event) {
    const { key, ctrlKey, metaKey, altKey } = event;
    if (ctrlKey || metaKey || altKey || key === "Tab") return;
    if (CSS.supports("selector(:open)") && node.matches(":open")) return event.stopPropagation();
    if (GALLERY_KEYS.has(key) || key === "Escape") {
      event.preventDefault();
      node.blur();
      if (key === "Escape") event.stopPropagation();
    } else if (OPENING_KEYS.has(key) || key.length === 1) {
      event.preventDefault();
      event.stopPropagation();
      isKeyboardDriven = OPENING_KEYS.has(key);
      if (!isKeyboardDriven)
        showToast("Nothing was changed. Press ↓ to open this list, or Esc to go back to the cells.");
      else if (!event.repeat) node.showPicker();
    }
  }

  function onchange() {
    const chosenValue = node.value;
    node.value = value; // the edit renders a new control; if it is refused, this one must show the current value
    if (!isKeyboardDriven) node.blur();
    runAction(() => onChange(chosenValue));
  }

  const onpointerdown = () => (isKeyboardDriven = false);
  const node = createElement("select", { ...attributes, onkeydown, onchange, onpointerdown }, options);
  node.value = value;
  return node;
}

/** Creates a group of buttons that leaves the focus in the gallery when one is clicked. */
export const createButtonGroup = (selector, attributes, ...buttons) =>
  createElement(selector, { role: "group", onmousedown: (event) => event.preventDefault(), ...attributes }, buttons);
