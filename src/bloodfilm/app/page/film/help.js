// The dialog that lists keyboard shortcuts.
import { showDialog } from "../dialogs.js";
import { createElement, createTable } from "../dom.js";

const COMMON_SHORTCUTS = [
  ["Z", "Undo"],
  [", and .", "Previous and next tab"],
  ["[ and ]", "Previous and next specimen"],
  ["Ctrl+Enter", "Go to signing"],
  ["Q", "Back to the worklist"],
];
export const GALLERY_SHORTCUTS = [
  ["Arrows", "Move; with Shift, select a range"],
  ["Space, Ctrl+A", "Select this one; select its group"],
  ["D", "Larger view; with two selected, side by side"],
  ["F", "Show it in its field"],
];

export function showShortcutsDialog(tabShortcuts = []) {
  const rows = [...tabShortcuts, ...COMMON_SHORTCUTS].map(([keys, action]) =>
    createElement("tr", createElement("td", createElement("kbd", keys)), createElement("td", action)),
  );
  showDialog("dialog", "Keys", createTable("table.plain", ["Key", "Action"], rows));
}
