// Sorted buckets of cells that are updated incrementally, so that an edit's cost does not grow with the film.

const MAX_INCREMENTAL_CHANGES = 500; // above this, sorting every bucket again is faster

export class CellBuckets {
  #getKey;
  #compare;
  #cells = [];
  #buckets = new Map();

  /**
   * @param {(cell: any) => string} getKey Must return the same key for a cell until `clear` is called.
   * @param {(cell: any) => number} getRank Orders each bucket, ascending.
   */
  constructor(getKey, getRank) {
    this.#getKey = getKey;
    this.#compare = (a, b) => getRank(a) - getRank(b) || Number(a.id > b.id) - Number(a.id < b.id);
  }

  clear() {
    this.#cells = [];
    this.#buckets = new Map();
  }

  /**
   * Returns the non-empty buckets of `cells`, by key. Callers must not modify them, and the next call may.
   * @param {any[]} cells From `Film.listUniqueCells`, in which a changed cell is a new object at the same index.
   * @returns {Map<string, any[]>}
   */
  update(cells) {
    if (cells === this.#cells) return this.#buckets;
    const changedIndices = [];
    for (let index = 0; index < cells.length; index++) {
      if (cells[index] !== this.#cells[index]) changedIndices.push(index);
    }
    if (cells.length !== this.#cells.length || changedIndices.length > MAX_INCREMENTAL_CHANGES) {
      this.#buckets = Map.groupBy(cells.toSorted(this.#compare), this.#getKey);
    } else {
      for (const index of changedIndices) this.#remove(this.#cells[index]);
      for (const index of changedIndices) this.#insert(cells[index]);
    }
    this.#cells = cells;
    return this.#buckets;
  }

  #remove(cell) {
    const key = this.#getKey(cell);
    const bucket = this.#buckets.get(key);
    bucket.splice(bucket.indexOf(cell), 1);
    if (!bucket.length) this.#buckets.delete(key);
  }

  #insert(cell) {
    const key = this.#getKey(cell);
    if (!this.#buckets.has(key)) this.#buckets.set(key, []);
    const bucket = this.#buckets.get(key);
    let [low, high] = [0, bucket.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.#compare(bucket[middle], cell) < 0) low = middle + 1;
      else high = middle;
    }
    bucket.splice(low, 0, cell);
  }
}
