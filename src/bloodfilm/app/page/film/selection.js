// A cursor and a selection, over items in display order.

export class Selection {
  items = [];
  cursor = 0;
  ids = new Set();
  #anchor = 0;

  get current() {
    return this.items[this.cursor];
  }

  /** The items that an edit applies to: the selected ones, or else the one under the cursor. */
  get targets() {
    if (!this.ids.size) return this.items.slice(this.cursor, this.cursor + 1);
    return this.items.filter((item) => this.ids.has(item.id));
  }

  indexOf(id) {
    return this.items.findIndex((item) => item.id === id);
  }

  /** Replaces the items. The cursor follows its item to the new index. */
  setItems(items) {
    const cursorId = this.current?.id;
    const anchorId = this.items[this.#anchor]?.id;
    this.items = items;
    const index = this.indexOf(cursorId);
    this.cursor = index < 0 ? Math.max(0, Math.min(this.cursor, items.length - 1)) : index;
    this.#anchor = anchorId === cursorId ? this.cursor : Math.max(0, this.indexOf(anchorId));
    if (this.ids.size) this.ids = new Set(this.targets.map((item) => item.id));
  }

  /** Items that were toggled individually stay selected, unless `clear` is set. A plain move clears a range. */
  moveTo(index, { extend = false, clear = false } = {}) {
    if (extend || clear || this.#anchor !== this.cursor) this.ids.clear();
    this.cursor = Math.max(0, Math.min(this.items.length - 1, index));
    if (extend) this.addRange(Math.min(this.#anchor, this.cursor), Math.max(this.#anchor, this.cursor) + 1);
    else this.#anchor = this.cursor;
  }

  addRange(start, end) {
    for (const item of this.items.slice(start, end)) this.ids.add(item.id);
  }

  toggle(index = this.cursor) {
    this.cursor = index;
    this.#anchor = index;
    if (this.current && !this.ids.delete(this.current.id)) this.ids.add(this.current.id);
  }
}
