// The client-side model of one specimen: the server's latest state, with this browser's unsaved edits applied.
// Every edit is made through a Film, and so can only refer to that specimen.
import { showToast } from "../dom.js";
import { enqueueEdit, flushOutbox, listRejectedEdits, listUnsavedEdits, outbox } from "../outbox.js";
import { ApiError, clientId, connection, getJson, postJson } from "../server.js";
import { formatLabel } from "../format.js";

const SEEN_BATCH_DELAY_MS = 400;
// The server needs about a second to conclude 20,000 cells, which would compete with the page while keys are pressed.
const MIN_CELLS_TO_DEBOUNCE = 3000;
const SYNC_DEBOUNCE_MS = 1000;
const UNDO_ROUTE = "undo_edit";

const parseRows = (table) =>
  table.rows.map((row) => Object.fromEntries(table.columns.map((name, index) => [name, row[index]])));
const compareConfidence = (a, b) => (a.confidence ?? 0) - (b.confidence ?? 0) || (a.id < b.id ? -1 : 1);

/**
 * Dispatches "items" when cells or objects change, "about" when anything else does, and "undone" with the id of the
 * first item that an undo restores.
 */
export class Film extends EventTarget {
  about = null;
  run = null;
  cells = []; // without unsaved edits, by ascending confidence; see `applyPatch`
  objects = [];
  objectTotals = {};
  nextLikeliestIds = []; // the red cells that follow the parasite suspects
  seenObjectIds = new Set(); // displayed in the Parasites tab since the film was opened
  cursorIds = {}; // by tab: the id of the item under its cursor
  fieldView = null; // the image, centre and zoom that the Fields tab last showed
  whiteView = ""; // "groups" or "types", once the reviewer has chosen one or edited in it
  version = "";
  #itemsById = new Map();
  #patchesById = new Map();
  #acknowledgedEdits = []; // accepted by the server, but not yet part of a response
  #undoSteps = new Map(); // by idempotency key: how this page reverts its edits optimistically
  #outboxState = ""; // identifies the part of the outbox that was last rendered
  #seenIds = new Set();
  #unsentSeenIds = [];
  #needsObjects = false;
  #objectScale = 1; // multiplies the number of objects that the server lists
  #objectsVersion = "";
  #uniqueCells = null; // cached until the server sends another set of cells
  #uniqueIndicesById = new Map();
  #outdatedIds = new Set(); // of the items that have changed since `#uniqueCells` was updated
  #unseenIds = new Set(); // of the unique cells
  #activeSync = Promise.resolve();
  #queuedSync = null;
  #syncTimer = null;

  constructor(id, signal) {
    super();
    this.id = id;
    outbox.addEventListener("settled", (event) => this.#handleSettled(/** @type {CustomEvent} */ (event).detail), {
      signal,
    });
    outbox.addEventListener("change", () => this.#handleOutboxChange(), { signal });
    connection.addEventListener("change", () => this.about && this.#notify("about"), { signal });
    signal.addEventListener("abort", () => this.#sendSeen());
    addEventListener("pagehide", () => this.#sendSeen(), { signal });
  }

  get patient() {
    const { details } = this.about.report;
    return details.patient_name || details.patient_id || this.about.name;
  }

  /** The findings, shortcuts, grades and limits that the server defines. */
  get catalog() {
    return this.about.catalog;
  }

  get isSealed() {
    return this.about.status === "signed";
  }

  get hasObjects() {
    return Boolean(this.#objectsVersion);
  }

  get hasUnsavedEdits() {
    return this.#listOverlayEdits().length > 0;
  }

  get isSyncScheduled() {
    return this.#syncTimer !== null;
  }

  get rejectedEdits() {
    return listRejectedEdits().filter((edit) => edit.body.specimen === this.id);
  }

  buildHash(tab, itemId = "") {
    return `#/film/${this.id}/${tab}/${encodeURIComponent(itemId)}`.replace(/\/$/, "");
  }

  /** Returns `item` with its unsaved edits applied. */
  applyPatch(item) {
    const patch = this.#patchesById.get(item.id);
    return patch ? { ...item, ...patch } : item;
  }

  getItem(id) {
    return this.#itemsById.has(id) ? this.applyPatch(this.#itemsById.get(id)) : undefined;
  }

  getImage(id) {
    return this.about.images.find((image) => image.id === id);
  }

  getLabel(findingName) {
    const { labels } = this.catalog;
    return Object.hasOwn(labels, findingName) ? labels[findingName] : formatLabel(findingName);
  }

  getShortLabel(name) {
    const { short_labels } = this.catalog;
    return Object.hasOwn(short_labels, name) ? short_labels[name] : this.getLabel(name);
  }

  /**
   * Lists each white cell once, with its unsaved edits applied. The list and its cells are immutable: after a change,
   * a new list has a new object for each changed cell.
   */
  listUniqueCells() {
    if (!this.#uniqueCells) {
      const cells = this.cells.filter((cell) => !cell.duplicate_of);
      this.#uniqueCells = cells.map((cell) => this.getItem(cell.id));
      this.#uniqueIndicesById = new Map(cells.map((cell, index) => [cell.id, index]));
      this.#unseenIds = new Set(cells.map((cell) => cell.id).filter((id) => !this.#seenIds.has(id)));
    } else if (this.#outdatedIds.size) {
      this.#uniqueCells = this.#uniqueCells.slice();
      for (const id of this.#outdatedIds) {
        if (this.#uniqueIndicesById.has(id)) this.#uniqueCells[this.#uniqueIndicesById.get(id)] = this.getItem(id);
      }
    }
    this.#outdatedIds.clear();
    return this.#uniqueCells;
  }

  countUnseenCells() {
    this.listUniqueCells();
    return this.isSealed ? 0 : this.#unseenIds.size;
  }

  /** Whether `cell` is neither dropped nor typed as something without a nucleus. */
  isNucleated(cell) {
    return !this.catalog.uncounted_types.includes(cell.cell_type);
  }

  /** Lists the fields of `cell` that `annotate` asks for and that nobody has set. */
  listOpenQuestions(cell) {
    const editedFields = cell.edited_fields.split(" ");
    if (editedFields.includes("cell_type") && !this.isNucleated(cell)) return [];
    return (this.about.questions[cell.id] ?? []).filter((name) => !editedFields.includes(name));
  }

  #notify(...eventNames) {
    for (const name of eventNames) this.dispatchEvent(new Event(name));
  }

  #listOverlayEdits() {
    return [...this.#acknowledgedEdits, ...listUnsavedEdits().filter((edit) => edit.body.specimen === this.id)];
  }

  #rebuildPatches() {
    for (const id of this.#patchesById.keys()) this.#outdatedIds.add(id);
    this.#patchesById = new Map();
    for (const [index, edit] of this.#listOverlayEdits().entries()) {
      const state = { unsaved: index >= this.#acknowledgedEdits.length, clientId: edit.body.context?.client_id };
      for (const [id, patch] of Object.entries(edit.patches ?? {})) {
        this.#patchesById.set(id, { ...this.#patchesById.get(id), ...patch, ...state });
        this.#outdatedIds.add(id);
      }
    }
  }

  #handleOutboxChange() {
    const keys = this.#listOverlayEdits().map((edit) => edit.key);
    const state = `${keys} ${this.#acknowledgedEdits.length} ${this.rejectedEdits.length}`;
    if (state === this.#outboxState || !this.about) return;
    this.#outboxState = state;
    this.#rebuildPatches();
    this.#notify("items", "about");
  }

  #handleSettled(edit) {
    if (edit.body.specimen !== this.id || !edit.label) return;
    if (!edit.rejection) this.#acknowledgedEdits.push(edit);
    clearTimeout(this.#syncTimer);
    if (this.cells.length < MIN_CELLS_TO_DEBOUNCE) this.syncInBackground();
    else this.#syncTimer = setTimeout(() => this.syncInBackground(), SYNC_DEBOUNCE_MS);
  }

  syncInBackground() {
    return this.sync().catch((error) => error.isUserFacing || reportError(error));
  }

  /** Resolves once the server has answered every edit, and the page shows the result. */
  async flush() {
    this.#sendSeen();
    if (!(await flushOutbox())) throw new ApiError("Some changes are not saved yet. Try again when they are.");
    await this.sync();
  }

  /** Resolves once the page has a response that was requested after this call. */
  sync() {
    clearTimeout(this.#syncTimer);
    this.#syncTimer = null;
    this.#queuedSync ??= this.#activeSync
      .catch(() => {})
      .then(() => {
        this.#queuedSync = null;
        return (this.#activeSync = this.#fetchState());
      });
    return this.#queuedSync;
  }

  async #fetchState() {
    const includedCount = this.#acknowledgedEdits.length;
    const response = await getJson("get_film", { specimen: this.id, since: this.version });
    const areObjectsOutdated = this.#needsObjects && this.#objectsVersion !== response.version;
    const objects =
      areObjectsOutdated && (await getJson("get_objects", { specimen: this.id, scale: this.#objectScale }));
    const hasRunChanged = JSON.stringify(this.run) !== JSON.stringify(response.run);
    this.run = response.run;
    this.version = response.version;
    if (response.about) this.about = response.about;
    if (response.cells) this.#updateCells(response.cells);
    if (objects) this.#updateObjects(objects, response.version);
    this.#acknowledgedEdits.splice(0, includedCount);
    this.#rebuildPatches();
    if (response.cells || objects || includedCount) this.#notify("items");
    if (response.about || hasRunChanged || includedCount) this.#notify("about");
  }

  #replaceItems(oldItems, newItems) {
    for (const item of oldItems) this.#itemsById.delete(item.id);
    for (const item of newItems) this.#itemsById.set(item.id, item);
    return newItems;
  }

  #updateCells(table) {
    const rows = parseRows(table);
    if (table.is_complete || rows.some((row) => row.duplicate_of !== this.#itemsById.get(row.id).duplicate_of)) {
      this.#uniqueCells = null;
    }
    if (table.is_complete) {
      this.cells = this.#replaceItems(this.cells, rows.sort(compareConfidence));
      for (const id of table.seen_ids) this.#seenIds.add(id);
    } else if (rows.length) {
      const rowsById = new Map(rows.map((row) => [row.id, row]));
      this.cells = this.cells.map((cell) => rowsById.get(cell.id) ?? cell);
      this.#replaceItems([], rows);
      for (const { id } of rows) this.#outdatedIds.add(id);
    }
  }

  #updateObjects(table, version) {
    this.objects = this.#replaceItems(this.objects, parseRows(table));
    this.objectTotals = table.totals;
    this.nextLikeliestIds = table.next_likeliest_ids;
    this.#objectsVersion = version;
  }

  loadObjects() {
    this.#needsObjects = true;
    return this.sync();
  }

  async loadMoreObjects() {
    await this.sync(); // so that no response with the old scale is still to come
    this.#objectScale *= 3;
    this.#objectsVersion = "outdated";
    await this.loadObjects();
  }

  checkEditable() {
    if (this.isSealed) throw new ApiError("This film is signed. To change it, click Amend.");
  }

  #createContext(patches = {}, baseRevision = this.about.revision) {
    // An edit to an item that shows another tab's unsaved edit is based on that edit, so it continues under its id.
    const precedingClientId = Object.keys(patches)
      .map((id) => this.#patchesById.get(id)?.clientId)
      .find(Boolean);
    return {
      idempotency_key: crypto.randomUUID(),
      base_revision: baseRevision,
      client_id: precedingClientId ?? clientId,
    };
  }

  /**
   * Queues an edit, and displays it at once. Returns its idempotency key.
   * @param {string} route
   * @param {object} body
   * @param {string} label Describes the edit in messages.
   * @param {Record<string, object>} patches The optimistic changes, by item id.
   * @param {{previous?: Record<string, object>, baseRevision?: number}} [options] `previous` has the displayed state
   *   of items that are neither cells nor objects. `baseRevision` defaults to the displayed revision.
   */
  edit(route, body, label, patches, { previous = {}, baseRevision } = {}) {
    this.checkEditable();
    const context = this.#createContext(patches, baseRevision);
    const inversePatches = Object.entries(patches).map(([id, patch]) => {
      const item = previous[id] ?? this.getItem(id);
      return [id, Object.fromEntries(Object.keys(patch).map((name) => [name, item[name]]))];
    });
    this.#undoSteps.set(context.idempotency_key, { label, patches: Object.fromEntries(inversePatches) });
    enqueueEdit({ route, body: { ...body, specimen: this.id, context }, label, patient: this.patient, patches });
    return context.idempotency_key;
  }

  /** Sends an edit whose response is needed, so it fails instead of being queued if the server is unreachable. */
  async editNow(route, body, baseRevision = this.about.revision) {
    this.checkEditable();
    const context = this.#createContext({}, baseRevision);
    await this.flush();
    try {
      return await postJson(route, { ...body, specimen: this.id, context });
    } finally {
      await this.syncInBackground();
    }
  }

  /** Finds the latest edit that is in force. Returns undefined if only the server can tell, after a pending undo. */
  #findUndoTarget() {
    const stack = [this.about.undoable];
    for (const { route, body, label } of this.#listOverlayEdits()) {
      const key = body.context?.idempotency_key;
      if (route === UNDO_ROUTE) stack.pop();
      else if (stack.at(-1)?.key !== key) stack.push({ key, description: label, targets: [] });
    }
    return stack.at(-1);
  }

  /** Undoes the latest edit. With `expectedKey`, does so only if that is the latest edit's key. */
  async undo(expectedKey = undefined) {
    this.checkEditable();
    while (this.#findUndoTarget() === undefined) await this.flush();
    const target = this.#findUndoTarget();
    if (!target) return showToast("There is nothing to undo for this specimen.");
    if (expectedKey && target.key !== expectedKey)
      return showToast("That is no longer the latest change. Nothing was undone.");
    const { label, patches } = this.#undoSteps.get(target.key) ?? { label: target.description, patches: {} };
    const body = { specimen: this.id, edit_key: target.key, context: this.#createContext(patches) };
    enqueueEdit({ route: UNDO_ROUTE, body, label: `undo of ${label}`, patient: this.patient, patches });
    showToast(`Undone: ${label}.`);
    this.dispatchEvent(new CustomEvent("undone", { detail: Object.keys(patches)[0] ?? target.targets[0] }));
  }

  hasSeen(cell) {
    return this.isSealed || this.#seenIds.has(cell.id);
  }

  markSeen(id) {
    if (this.#seenIds.has(id)) return;
    this.#seenIds.add(id);
    this.#unseenIds.delete(id);
    if (this.#unsentSeenIds.push(id) === 1) setTimeout(() => this.#sendSeen(), SEEN_BATCH_DELAY_MS);
  }

  #sendSeen() {
    if (!this.#unsentSeenIds.length) return;
    enqueueEdit({ route: "mark_seen", body: { specimen: this.id, cell_ids: this.#unsentSeenIds.splice(0) } });
    this.#notify("about");
  }
}
