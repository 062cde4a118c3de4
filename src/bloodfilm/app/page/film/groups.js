// Review by groups: the undecided white cells as groups of similar cells, each of which one action can type.
import { createButton, createElement, showToast } from "../dom.js";
import { getColour, postJson } from "../server.js";
import { formatCount, formatNumber, joinParts } from "../format.js";
import { CellBuckets } from "./buckets.js";
import { mayBeBlast, retypeCells } from "./corrections.js";
import { REACTION_TIME_MS } from "./gallery.js";
import { showTypeDialog } from "./types.js";

const RUNNER_UP_SAMPLE_SIZE = 200;
const MIN_SHARE_TO_OFFER_CLEARING = 0.25; // of a group of possible blasts, for which the other type is suggested

const countItems = (buckets) => buckets.reduce((total, bucket) => total + bucket.length, 0);
/** Whether the model is sure of the cell's type, and no decision contradicts it. */
const isConfident = (film, cell) =>
  !mayBeBlast(cell) && cell.suggestion === cell.cell_type && cell.confidence >= film.catalog.low_confidence_below;

/** Returns the two commonest suggestions in `buckets`. A unanimous group's second is its commonest runner-up. */
function rankSuggestions(buckets) {
  const votes = new Map();
  const addVote = (type, weight) => type && votes.set(type, (votes.get(type) ?? 0) + weight);
  for (const bucket of buckets) addVote(bucket[0].suggestion, bucket.length);
  const sample = buckets.flatMap((bucket) => bucket.slice(-RUNNER_UP_SAMPLE_SIZE));
  for (const cell of sample) addVote(cell.runner_up, 0.5 / sample.length); // in total, less than one suggestion
  return [...votes.keys()].sort((a, b) => votes.get(b) - votes.get(a) || (a < b ? -1 : 1)).slice(0, 2);
}

/** Orders a group: possible blasts among another type, cells with another suggestion, less sure cells, the rest. */
function sortBuckets(film, buckets, type) {
  function getRank(cell) {
    if (type !== "blast" && mayBeBlast(cell)) return 0;
    return (cell.suggestion === type ? 3 : 1) + Number(isConfident(film, cell));
  }
  const getTiebreaker = (cell) => `${cell.suggestion} ${mayBeBlast(cell)}`;
  return buckets.toSorted(([a], [b]) => getRank(a) - getRank(b) || getTiebreaker(a).localeCompare(getTiebreaker(b)));
}

/**
 * Divides a group's buckets for a decision on `type`. If the model suggests `type` for part of the group, the cells
 * that are confidently of another type are skipped. If it does not, the reviewer is overruling it for all of them.
 */
function partitionBuckets(film, buckets, type) {
  const isSkippedBlast = ([cell]) => type !== "blast" && mayBeBlast(cell);
  const candidates = buckets.filter((bucket) => !isSkippedBlast(bucket));
  const isSuggested = candidates.some(([cell]) => cell.suggestion === type);
  const isDissenter = ([cell]) => isSuggested && cell.cell_type !== type && isConfident(film, cell);
  return { targets: candidates.filter((bucket) => !isDissenter(bucket)), dissenters: candidates.filter(isDissenter) };
}

export class CellGroups {
  static #instances = new WeakMap();
  #film;
  #buckets; // the undecided cells of one bucket share their group, suggestion, `mayBeBlast` and `isConfident`
  #splitKeysById = new Map(); // "2.1" is the first group that was split off group 2
  #splitCount = 0;
  #proposals = new Map(); // by group key: what the group's first button does, and when that last changed

  constructor(film) {
    this.#film = film;
    const getBucketKey = (cell) =>
      cell.reviewed
        ? `decided ${cell.cell_type}`
        : `${this.#getKey(cell)} ${mayBeBlast(cell)} ${isConfident(film, cell)} ${cell.suggestion}`;
    this.#buckets = new CellBuckets(getBucketKey, (cell) => -cell.outlier_score);
  }

  /** A film's groups outlive the tab, so that a split survives a visit to another tab. */
  static forFilm(film) {
    if (!this.#instances.has(film)) this.#instances.set(film, new CellGroups(film));
    return this.#instances.get(film);
  }

  #getKey(cell) {
    return this.#splitKeysById.get(cell.id) ?? cell.group_id;
  }

  #buildGroup(key, unsortedBuckets) {
    const types = rankSuggestions(unsortedBuckets);
    const buckets = sortBuckets(this.#film, unsortedBuckets, types[0]);
    const items = [].concat(...buckets);
    const blastCount = countItems(buckets.filter(([cell]) => mayBeBlast(cell)));
    if (blastCount === items.length && types.length && types[0] !== "blast") types[1] = "blast";
    const proposal = `${types[0]} ${blastCount === items.length}`;
    const previous = this.#proposals.get(key);
    if (previous?.proposal !== proposal) {
      this.#proposals.set(key, { proposal, changedAtMs: previous ? performance.now() : -Infinity });
    }
    return {
      key,
      types,
      targetCounts: types.map((type) => countItems(partitionBuckets(this.#film, buckets, type).targets)),
      blastCount,
      name: `Group ${key}`,
      colour: getColour(types[0]),
      note: joinParts(formatCount(items.length, "cell"), blastCount > 0 && formatCount(blastCount, "possible blast")),
      buckets,
      items,
    };
  }

  /** Lists the groups of undecided cells, each after those that were split off it, then the decided cells by type. */
  list() {
    const film = this.#film;
    const buckets = this.#buckets.update(film.listUniqueCells()).values();
    const bucketsByKey = Map.groupBy(buckets, ([cell]) => (cell.reviewed ? null : this.#getKey(cell)));
    const cellsByType = new Map(bucketsByKey.get(null)?.map((cells) => [cells[0].cell_type, cells]));
    bucketsByKey.delete(null);
    const getSplitRank = (key) => Number(`${key}`.split(".")[1] ?? 0);
    const keys = [...bucketsByKey.keys()];
    keys.sort((a, b) => parseInt(a) - parseInt(b) || getSplitRank(b) - getSplitRank(a));
    const types = new Set([...film.about.choices.cell_type, ...cellsByType.keys()]);
    return [
      ...keys.map((key) => this.#buildGroup(key, bucketsByKey.get(key))),
      ...[...types]
        .filter((type) => cellsByType.has(type))
        .map((type) => ({
          name: `Decided: ${film.getLabel(type)}`,
          colour: getColour(type),
          items: cellsByType.get(type),
        })),
    ];
  }

  /** Whether the group's suggestion changed too recently for the reviewer to have noticed. */
  hasJustChanged(group) {
    return performance.now() - this.#proposals.get(group.key).changedAtMs < REACTION_TIME_MS;
  }

  /** Moves the cells with `cellIds` into a new group, which precedes `group`. */
  detach(group, cellIds) {
    const key = `${parseInt(group.key)}.${++this.#splitCount}`;
    for (const id of cellIds) this.#splitKeysById.set(id, key);
    this.#buckets.clear();
  }
}

/**
 * Creates the commands that act on a whole group, and the buttons for its heading.
 * @param {import("./film.js").Film} film
 * @param {import("./gallery.js").Gallery} gallery
 */
export function createGroupCommands(film, gallery) {
  const cellGroups = CellGroups.forFilm(film);
  const isCleared = (group, type) => type !== "blast" && group.blastCount === group.items.length;

  function typeGroup({ name }, type, { subtype = undefined, isSuggested = false } = {}) {
    film.checkEditable();
    const group = gallery.findGroup(name);
    if (!group) return showToast(`${name} has no undecided cells left.`);
    if ((isSuggested || isCleared(group, type)) && cellGroups.hasJustChanged(group)) {
      return showToast(`${group.name} has just changed. Look at it again; nothing was typed.`);
    }
    const findUndecided = (cells) => cells.find((cell) => !film.getItem(cell.id).reviewed);
    const dissenters = new Set(partitionBuckets(film, group.buckets, type).dissenters.flat());
    const edit = (cells) => retypeCells(film, cells, type, { subtype, dissenters });
    gallery.editGroup(group, edit, findUndecided);
  }

  function acceptSuggestion(group) {
    const [type] = group.types;
    if (!type) showToast(`${group.name} has no suggested type.`);
    else if (!isCleared(group, type)) typeGroup(group, type, { isSuggested: true });
    else showToast(`Only ${formatCount(group.blastCount, "possible blast")} left: press Shift and a type's own key.`);
  }

  /** Detaches the selected cells if there are any, and else the smaller of the group's two clusters. */
  async function splitGroup({ name }) {
    const group = gallery.findGroup(name);
    const ids = group.items.map((cell) => cell.id);
    let detachedIds = ids.filter((id) => gallery.selection.ids.has(id));
    if (!detachedIds.length || detachedIds.length === ids.length) {
      detachedIds = await postJson("split_group", { specimen: film.id, cell_ids: ids });
    }
    if (!detachedIds.length) return showToast("These cells are too alike to split. Select some, then split them off.");
    cellGroups.detach(group, detachedIds);
    gallery.updateLayout();
    const detachedIdSet = new Set(detachedIds);
    gallery.moveToMatch((cell) => detachedIdSet.has(cell.id));
  }

  function createTypeButton(group, type, index) {
    const label = film.getShortLabel(type).toLowerCase();
    const text = isCleared(group, type)
      ? `Clear ${formatNumber(group.blastCount)} as ${label}`
      : `Type ${formatNumber(group.targetCounts[index])} as ${label}`;
    const kind = (isCleared(group, type) ? "clearing" : index ? "" : "primary") + (index ? " alternative" : "");
    return createButton(text, () => typeGroup(group, type, { isSuggested: true }), { kind: kind.trim(), tabindex: -1 });
  }

  /** The heading is outside the tab order and the accessibility tree; each button has a shortcut instead. */
  function createButtons(group) {
    const chooseType = () =>
      showTypeDialog(film, `${group.name}: ${group.note}`, (type, subtype) => typeGroup(group, type, { subtype }));
    const getSuggestedShare = (type) =>
      countItems(group.buckets.filter(([cell]) => cell.suggestion === type)) / group.items.length;
    const isOffered = (type, index) =>
      !index || !isCleared(group, type) || getSuggestedShare(type) >= MIN_SHARE_TO_OFFER_CLEARING;
    const buttons = [
      group.types.filter(isOffered).map((type, index) => createTypeButton(group, type, index)),
      createButton("Other…", chooseType, { tabindex: -1 }),
      group.items.length > 1 && createButton("Split", () => splitGroup(group), { tabindex: -1 }),
    ];
    return createElement("span.group-actions", { onmousedown: (event) => event.preventDefault() }, buttons);
  }

  return { typeGroup, acceptSuggestion, splitGroup, createButtons };
}
