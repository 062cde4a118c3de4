// A virtualized gallery of grouped images, for mouse and keyboard. Only the rows near the viewport have elements.
import { createDot, createElement, renderIfChanged, setText, showToast } from "../dom.js";
import { connection, isOnline } from "../server.js";
import { formatNumber, joinParts } from "../format.js";
import { Selection } from "./selection.js";
import { observePainting } from "./visibility.js";

const HEADING_PX = 36;
const WRAPPED_HEADING_PX = 64; // with its buttons on a second line
const MIN_UNWRAPPED_WIDTH_PX = 620;
const CAPTION_PX = 20;
const MARGIN_PX = 10;
const DRAG_THRESHOLD_PX = 8;
export const REACTION_TIME_MS = 600; // a key that comes sooner after the cursor's item changed was meant for the previous item

const getTileId = (itemId) => itemId.replace(/\W/g, "-");

/**
 * @typedef {object} GallerySource
 * @property {string} label
 * @property {number} tilePx The preferred width of a tile.
 * @property {() => {name: string, items: any[], colour?: string, note?: string, types?: string[]}[]} listGroups
 * @property {(item: any, onload: () => void) => Element} createImage
 * @property {(item: any, group: any) => {caption: string, badge?: string, isCritical?: boolean}} describe
 * @property {(group: any) => any} [createActions] Returns the controls for a group's heading, if it has any.
 * @property {() => void} onCursor
 * @property {() => void} onOpen
 * @property {(id: string) => boolean} [hasSeen]
 * @property {(id: string) => void} [onSeen] Called once the item's image has been painted.
 */

export class Gallery {
  selection = new Selection();
  #source;
  #canvas = createElement("div.canvas");
  #nodesByKey = new Map();
  #rows = []; // { top, start, end, group }: a range of item indices, which is empty for a heading
  #idsInView = []; // of the drawn items whose centre is inside the viewport
  #tileWidth = 0;
  #tileHeight = 0;
  #headingHeight = HEADING_PX;
  #hasInteracted = false; // until then, the cursor stays on the first item while more arrive
  #displacedAtMs = -Infinity;
  #isEditing = false;
  #cachedViewport = null;
  #schedulePaintCheck;

  /** @param {GallerySource} source */
  constructor(source, signal) {
    this.#source = source;
    const attributes = { tabindex: 0, role: "listbox", "aria-multiselectable": "true", "aria-label": source.label };
    this.node = createElement("div.gallery", attributes, this.#canvas);
    this.node.addEventListener("scroll", () => this.#draw());
    this.node.addEventListener("pointerdown", () => this.#markInteraction());
    this.#canvas.addEventListener("pointerdown", (event) => {
      if (event.pointerType === "mouse" && event.button === 0 && !event.target.closest("button"))
        this.#startDrag(event);
    });
    this.#schedulePaintCheck = observePainting(() => this.#listUnseenImages(), source.onSeen, signal);
    connection.addEventListener("change", () => isOnline() && this.#reloadImages(), { signal });
    const resizeObserver = new ResizeObserver(() => this.updateLayout());
    resizeObserver.observe(this.node);
    signal.addEventListener("abort", () => resizeObserver.disconnect());
  }

  /** Cached until the current script ends, since each read of the node's geometry after a change forces a layout. */
  get #viewport() {
    if (!this.#cachedViewport?.clientHeight) {
      const { scrollTop, clientWidth, clientHeight } = this.node;
      this.#cachedViewport = { scrollTop, clientWidth, clientHeight };
      queueMicrotask(() => (this.#cachedViewport = null));
    }
    return this.#cachedViewport;
  }

  #setScrollTop(scrollTop) {
    if (scrollTop === this.#viewport.scrollTop) return;
    this.node.scrollTop = scrollTop;
    this.#viewport.scrollTop = this.node.scrollTop;
  }

  /** Regroups the items. The group that is in view keeps its position on the screen. */
  updateLayout() {
    const { scrollTop, clientWidth, clientHeight } = this.#viewport;
    const wasCursorInView = this.#isCursorInView();
    const anchorRow = wasCursorInView
      ? this.#findRow(this.selection.cursor)
      : this.#rows.find((row) => row.top >= scrollTop);
    const groups = this.#source.listGroups();
    const totalHeight = this.#buildRows(groups, Math.max(this.#source.tilePx, clientWidth - 2 * MARGIN_PX));
    this.#setItems([].concat(...groups.map((group) => group.items)));
    this.#canvas.style.height = `${totalHeight + MARGIN_PX}px`;
    this.#canvas.style.setProperty("--tile", `${this.#tileWidth}px`);
    const anchorHeading = scrollTop > 0 && this.#rows.find((row) => row.group.name === anchorRow?.group.name);
    const anchoredScrollTop = anchorHeading ? scrollTop + anchorHeading.top - anchorRow.group.top : scrollTop;
    this.#setScrollTop(Math.max(0, Math.min(anchoredScrollTop, totalHeight + MARGIN_PX - clientHeight)));
    if (this.#isEditing) return; // `editSelection` moves the cursor and renders
    if (wasCursorInView && !this.#isCursorInView()) this.#scrollToCursor(); // new cells pushed it out of view
    this.#render();
  }

  /** Returns the total height. */
  #buildRows(groups, availableWidth) {
    const columnCount = Math.max(1, Math.round(availableWidth / this.#source.tilePx));
    this.#tileWidth = Math.floor(availableWidth / columnCount);
    this.#tileHeight = this.#tileWidth + CAPTION_PX;
    const isWrapped = availableWidth < MIN_UNWRAPPED_WIDTH_PX && groups.some((group) => group.types);
    this.#headingHeight = isWrapped ? WRAPPED_HEADING_PX : HEADING_PX;
    this.#canvas.classList.toggle("wrapped", isWrapped);
    this.#canvas.style.setProperty("--heading", `${this.#headingHeight}px`);
    this.#rows = [];
    let top = 0;
    let firstIndex = 0;
    for (const properties of groups) {
      const group = { ...properties, top, start: firstIndex, end: firstIndex + properties.items.length };
      this.#rows.push({ top, start: firstIndex, end: firstIndex, group });
      top += this.#headingHeight;
      for (let start = firstIndex; start < group.end; start += columnCount, top += this.#tileHeight) {
        this.#rows.push({ top, start, end: Math.min(start + columnCount, group.end), group });
      }
      group.bottom = top;
      firstIndex = group.end;
    }
    return top;
  }

  #setItems(items) {
    const previousId = this.selection.current?.id;
    this.selection.setItems(items);
    if (!this.#hasInteracted) this.selection.moveTo(0);
    if (previousId && previousId !== this.selection.current?.id) this.#displacedAtMs = performance.now();
  }

  #markInteraction() {
    this.#hasInteracted = true;
    this.#displacedAtMs = -Infinity;
  }

  #findRow(index) {
    return this.#rows.find((row) => index >= row.start && index < row.end);
  }

  #isCursorInView() {
    const offset = this.#findRow(this.selection.cursor)?.top - this.#viewport.scrollTop;
    return offset > -this.#tileHeight / 2 && offset < this.#viewport.clientHeight - this.#tileHeight / 2;
  }

  #listRowsBetween(top, bottom) {
    return this.#rows.filter((row) => row.top >= top && row.top <= bottom);
  }

  /** @returns {[string, HTMLImageElement][]} */
  #listUnseenImages() {
    if (!this.#source.onSeen) return [];
    return this.#idsInView
      .filter((id) => !this.#source.hasSeen(id))
      .map((id) => [id, this.#nodesByKey.get(id).querySelector("img")]);
  }

  #reloadImages() {
    this.#nodesByKey.clear();
    this.#canvas.replaceChildren();
    this.#draw();
  }

  #getOrCreateNode(key, createNode, drawnKeys) {
    if (!this.#nodesByKey.has(key)) this.#nodesByKey.set(key, this.#canvas.appendChild(createNode()));
    drawnKeys.add(key);
    return this.#nodesByKey.get(key);
  }

  #createTile(item) {
    const onclick = (event) => event.detail > 1 || this.#handleClick(event, this.selection.indexOf(item.id));
    const ondblclick = (event) => event.target.matches(".tick") || this.#source.onOpen();
    const parts = ["tick", "badge", "caption"].map((name) => createElement(`span.${name}`));
    const image = this.#source.createImage(item, this.#schedulePaintCheck);
    return createElement("div", { id: getTileId(item.id), role: "option", onclick, ondblclick }, image, parts);
  }

  #drawTile(index, left, { top, group }, drawnKeys) {
    const { items, cursor, ids } = this.selection;
    const item = items[index];
    const node = this.#getOrCreateNode(item.id, () => this.#createTile(item), drawnKeys);
    node.style.transform = `translate(${MARGIN_PX + left}px, ${top}px)`;
    node.ariaDescription = index === cursor ? joinParts(group.name, group.note) : null;
    const { caption, badge = "", isCritical } = this.#source.describe(item, group);
    const classes = {
      tile: true,
      cursor: index === cursor,
      picked: ids.has(item.id),
      reviewed: item.reviewed && !item.unsaved,
      unsaved: item.unsaved,
      critical: isCritical,
    };
    node.className = Object.keys(classes)
      .filter((name) => classes[name])
      .join(" ");
    node.ariaSelected = ids.size ? ids.has(item.id) : index === cursor;
    const [, , badgeNode, captionNode] = node.children;
    setText(badgeNode, badge);
    setText(captionNode, caption);
  }

  /** The heading is sticky within a box that spans its group. */
  #drawHeading(group, drawnKeys) {
    const { name, colour, note = formatNumber(group.items.length), top, bottom } = group;
    const createBox = () => createElement("div.group-box", { "aria-hidden": "true" }, createElement("div.heading"));
    const box = this.#getOrCreateNode(`group ${name}`, createBox, drawnKeys);
    Object.assign(box.style, { top: `${top}px`, height: `${bottom - top}px` });
    renderIfChanged(box.firstChild, [colour, note, group.types, group.targetCounts], () => [
      createDot(colour),
      createElement("b", name),
      createElement("small", note),
      this.#source.createActions?.(group) ||
        createElement("span.link", { onclick: () => this.#selectGroup(this.findGroup(name)) }, "Select all"),
    ]);
  }

  #draw() {
    const drawnKeys = new Set();
    const { scrollTop, clientHeight } = this.#viewport;
    const rows = this.#listRowsBetween(scrollTop - 2 * this.#tileHeight, scrollTop + clientHeight + this.#tileHeight);
    for (const group of new Set(rows.map((row) => row.group))) this.#drawHeading(group, drawnKeys);
    for (const row of rows) {
      for (let index = row.start; index < row.end; index++) {
        this.#drawTile(index, (index - row.start) * this.#tileWidth, row, drawnKeys);
      }
    }
    for (const [key, node] of this.#nodesByKey) {
      if (drawnKeys.has(key)) continue;
      this.#nodesByKey.delete(key);
      node.remove();
    }
    this.#idsInView = rows
      .filter((row) => Math.abs(row.top + this.#tileWidth / 2 - scrollTop - clientHeight / 2) < clientHeight / 2)
      .flatMap((row) => this.selection.items.slice(row.start, row.end).map((item) => item.id));
    const id = this.selection.current?.id;
    if (drawnKeys.has(id)) this.node.setAttribute("aria-activedescendant", getTileId(id));
    else this.node.removeAttribute("aria-activedescendant");
    this.#schedulePaintCheck();
  }

  #render() {
    this.#draw();
    this.node.classList.toggle("picking", this.selection.ids.size > 0);
    this.#source.onCursor();
  }

  #scrollToCursor() {
    const top = this.#findRow(this.selection.cursor)?.top ?? 0;
    const { scrollTop, clientHeight } = this.#viewport;
    const minScrollTop = top + this.#tileHeight - clientHeight;
    this.#setScrollTop(Math.max(minScrollTop, Math.min(scrollTop, top - this.#headingHeight)));
  }

  #handleClick(event, index) {
    const { selection } = this;
    if (event.ctrlKey || event.metaKey) {
      if (!selection.ids.size && index !== selection.cursor) selection.toggle();
      selection.toggle(index);
    } else if (event.target.matches(".tick")) selection.toggle(index);
    else selection.moveTo(index, { extend: event.shiftKey, clear: true });
    this.#render();
  }

  /** Dragging draws a rectangle, and selects the tiles that it intersects. */
  #startDrag(startEvent) {
    const toCanvasPoint = (event) => {
      const { left, top } = this.#canvas.getBoundingClientRect();
      return { x: event.clientX - left, y: event.clientY - top };
    };
    const start = toCanvasPoint(startEvent);
    const rectangle = createElement("div.band");
    const controller = new AbortController();
    const handleMove = (event) => {
      const end = toCanvasPoint(event);
      const box = new DOMRect(start.x, start.y, end.x - start.x, end.y - start.y);
      if (!rectangle.isConnected && Math.hypot(box.width, box.height) < DRAG_THRESHOLD_PX) return;
      this.#canvas.append(rectangle);
      this.#canvas.setPointerCapture(event.pointerId);
      const size = { width: `${Math.abs(box.width)}px`, height: `${Math.abs(box.height)}px` };
      Object.assign(rectangle.style, { left: `${box.left}px`, top: `${box.top}px`, ...size });
      this.#selectWithin(box);
    };
    const handleEnd = () => {
      controller.abort();
      rectangle.remove();
    };
    addEventListener("pointermove", handleMove, { signal: controller.signal });
    for (const name of ["pointerup", "pointercancel"]) addEventListener(name, handleEnd, { signal: controller.signal });
  }

  #selectWithin(box) {
    const { selection } = this;
    const toColumn = (x) => Math.max(0, Math.floor((x - MARGIN_PX) / this.#tileWidth));
    selection.ids.clear();
    for (const row of this.#listRowsBetween(box.top - this.#tileHeight, box.bottom)) {
      selection.addRange(row.start + toColumn(box.left), Math.min(row.end, row.start + toColumn(box.right) + 1));
    }
    if (selection.ids.size) selection.cursor = selection.items.indexOf(selection.targets[0]);
    this.#render();
  }

  moveTo(index, options) {
    this.#markInteraction();
    this.selection.moveTo(index, options);
    this.#scrollToCursor();
    this.#render();
  }

  #moveByRows(rowOffset, extend) {
    const itemRows = this.#rows.filter((row) => row.end > row.start);
    const from = this.#findRow(this.selection.cursor);
    const to = itemRows[Math.max(0, Math.min(itemRows.length - 1, itemRows.indexOf(from) + rowOffset))];
    if (to) this.moveTo(Math.min(to.end - 1, to.start + this.selection.cursor - from.start), { extend });
  }

  /** Moves to the first item that satisfies `predicate`. Returns whether there is one. */
  moveToMatch(predicate) {
    const index = this.selection.items.findIndex(predicate);
    if (index >= 0) this.moveTo(index, { clear: true });
    return index >= 0;
  }

  moveToId(id) {
    return this.moveToMatch((item) => item.id === id);
  }

  /** The group that contains the cursor. */
  get currentGroup() {
    return this.#findRow(this.selection.cursor)?.group;
  }

  /** Returns the current state of the group with this name, since a button or a dialog may outlive a layout. */
  findGroup(name) {
    return this.#rows.find((row) => row.group.name === name)?.group;
  }

  #selectGroup(group = this.currentGroup) {
    if (!group) return;
    this.#markInteraction();
    const { cursor } = this.selection;
    this.selection.moveTo(cursor >= group.start && cursor < group.end ? cursor : group.start, { clear: true });
    this.selection.addRange(group.start, group.end);
    this.#render();
  }

  #toggleCurrent() {
    this.#markInteraction();
    this.selection.toggle();
    this.#render();
  }

  /** Returns whether anything was selected. */
  clearSelection() {
    const hadSelection = this.selection.ids.size > 0;
    this.selection.ids.clear();
    this.#render();
    return hadSelection;
  }

  /**
   * Calls `edit` on the selection's targets, then moves the cursor to the item that followed them.
   * @param {(items: any[]) => void} edit
   * @param {(items: any[]) => any} [findUnfinished] Returns an edited item that the cursor should stay on.
   */
  editSelection(edit, findUnfinished = () => null) {
    const { targets, items, ids } = this.selection;
    if (!targets.length) return;
    if (performance.now() - this.#displacedAtMs < REACTION_TIME_MS) {
      return showToast("Another cell has just come under the cursor. Nothing was changed.");
    }
    if (!ids.size && !this.#isCursorInView()) {
      this.moveTo(this.selection.cursor);
      return showToast("The cell under the cursor was out of view. Nothing was changed.");
    }
    this.#markInteraction();
    const next = items[items.indexOf(targets.at(-1)) + 1];
    ids.clear();
    this.#isEditing = true;
    try {
      edit(targets);
    } finally {
      this.#isEditing = false;
    }
    const destination = findUnfinished(targets) ?? next;
    if (!destination || !this.moveToId(destination.id)) this.#render();
  }

  /** Like `editSelection`, for all items of `group`, provided that part of it is in view. */
  editGroup(group, edit, findUnfinished) {
    const { scrollTop, clientHeight } = this.node;
    const margin = this.#tileHeight / 2;
    if (group.bottom - margin < scrollTop || group.top + this.#headingHeight + margin > scrollTop + clientHeight) {
      this.moveTo(group.start, { clear: true });
      return showToast("That group was out of view. Nothing was changed.");
    }
    this.#selectGroup(group);
    this.editSelection(edit, findUnfinished);
  }

  /** Returns the gallery's action for a key event, if it has one. */
  getKeyAction({ key, shiftKey: extend, ctrlKey, metaKey }) {
    if (ctrlKey || metaKey) return key.toLowerCase() === "a" ? () => this.#selectGroup() : undefined;
    const countPageRows = () => Math.max(1, Math.floor(this.node.clientHeight / this.#tileHeight));
    return {
      ArrowLeft: () => this.moveTo(this.selection.cursor - 1, { extend }),
      ArrowRight: () => this.moveTo(this.selection.cursor + 1, { extend }),
      ArrowUp: () => this.#moveByRows(-1, extend),
      ArrowDown: () => this.#moveByRows(1, extend),
      PageUp: () => this.#moveByRows(-countPageRows(), extend),
      PageDown: () => this.#moveByRows(countPageRows(), extend),
      Home: () => this.moveTo(0, { extend }),
      End: () => this.moveTo(Infinity, { extend }),
      " ": () => this.#toggleCurrent(),
    }[key];
  }
}
