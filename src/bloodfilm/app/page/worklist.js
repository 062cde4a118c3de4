// The worklist screen: all specimens by urgency, with a status filter and a search.
import { createAppBar, createFlagChip, createStatusPill, describeMoreFlags } from "./bar.js";
import {
  createButton,
  createElement,
  createTable,
  navigateTo,
  renderIfChanged,
  runAction,
  setChildren,
  showToast,
  startPolling,
} from "./dom.js";
import { showExportDialog } from "./exports.js";
import { showNewSpecimenDialog } from "./intake.js";
import { acceptDrops, createPickButton, SHEET_TYPES } from "./picking.js";
import { getJson, postJson, workspace } from "./server.js";
import { createSheetNotice, showSheetDialog } from "./sheet.js";
import { transfers } from "./uploads.js";
import { formatCount, formatLabel, formatNumber, formatTime, joinParts, normalizeText } from "./format.js";

const PAGE_SIZE = 60;
const BUSY_POLL_MS = 700;
const IDLE_POLL_MS = 2000;
const FILTERS = ["all", "waiting", "started", "changed", "signed", "undelivered", "removed"];
const COLUMNS = ["Patient", "Specimen", "Date", "Priority and flags", "White cells", "Status"];

// Module state outlives the screen, so that Back returns to the same list.
const view = { filter: "all", search: "" };
let worklist = null;
let parsedQuery = { text: "", words: [] }; // one query is matched against thousands of rows

/** Splits text into words, each without its letter case, accents and punctuation. */
const tokenize = (text) =>
  normalizeText(text)
    .split(/[\s,;^]+/)
    .map((word) => word.replace(/\p{P}/gu, ""))
    .filter(Boolean);

/**
 * Returns whether every word of `query` occurs, in any order, in the row's patient name, IDs or specimen name.
 * @param {string} query
 */
export function matchesSearch(row, query) {
  if (query !== parsedQuery.text) parsedQuery = { text: query, words: tokenize(query) };
  row.searchText ??= tokenize([row.patient_name, row.patient_id, row.accession, row.name].join(" ")).join(" ");
  return parsedQuery.words.every((word) => row.searchText.includes(word));
}

const isUndelivered = (row) => Boolean(worklist.deliveries[row.id]?.is_problem);

function filterRows(filter, query = "") {
  const isMatch = (row) => (filter === "undelivered" ? isUndelivered(row) : ["all", row.status].includes(filter));
  const rows = filter === "removed" ? worklist.removed : worklist.rows.filter(isMatch);
  return query ? rows.filter((row) => matchesSearch(row, query)) : rows;
}

async function loadWorklist(preview = false) {
  const previous = worklist; // another call may replace `worklist` while this one waits
  const response = await getJson("get_worklist", { since: previous?.version ?? "", preview });
  if (response.omits_finished)
    response.rows = response.rows.concat(previous.rows.filter((row) => row.status === "signed" && !row.urgent));
  worklist = response.rows ? response : { ...previous, running: response.running };
}

/**
 * Returns the ID of the specimen `offset` positions from `specimenId`; with `unsignedOnly`, that of the most urgent
 * other specimen that is not signed.
 * @param {string} specimenId
 * @param {number} offset
 */
export async function findAdjacentSpecimen(specimenId, offset, unsignedOnly = false) {
  await loadWorklist();
  if (unsignedOnly) return worklist.rows.find((row) => row.id !== specimenId && row.status !== "signed")?.id;
  // Ordered by name, because the review itself changes the order by urgency.
  const { compare } = new Intl.Collator("en", { numeric: true });
  const ids = worklist.rows.toSorted((a, b) => compare(a.name, b.name)).map((row) => row.id);
  return ids.at((ids.indexOf(specimenId) + offset) % ids.length);
}

/** @param {string} specimenId */
export async function listOtherSpecimens(specimenId) {
  await loadWorklist();
  return worklist.rows.filter((row) => row.id !== specimenId);
}

export const describeSpecimen = (row) =>
  joinParts(row.patient_name, row.patient_id, row.accession !== row.name && row.accession, row.name);

function describeProgress(row) {
  const transfer = transfers.get(row.id);
  if (transfer?.active) return `Receiving ${transfer.sent} of ${transfer.total}`;
  if (worklist.running.includes(row.id)) return "Analysing…";
  if (row.missing_file_count) return `${formatCount(row.missing_file_count, "file")} missing`;
  if (row.pending_file_count) return `${formatCount(row.pending_file_count, "file")} not analysed`;
  return transfer?.failed.length ? `${formatCount(transfer.failed.length, "file")} not read` : row.signed_by;
}

/** The first line has the priority and the flag that sets it. The other flags are behind their count. */
function createFlagsCell(row) {
  const { priority, flags, status } = row;
  const [reason, ...chips] = flags.map((flag) => createFlagChip(flag));
  const summary = createElement("summary", describeMoreFlags(flags.slice(1)));
  const onclick = (event) => event.stopPropagation(); // a click on the row opens the film
  const label = createElement("li.pill.priority", { class: status !== "signed" && priority }, formatLabel(priority));
  return createElement(
    "td.flagged",
    createElement("ul.flags.reason", label, reason),
    chips.length > 0 && createElement("details", { onclick }, summary, createElement("ul.flags", chips)),
    createElement("small", worklist.counts_notes[row.id]),
    createElement("small", { class: isUndelivered(row) && "problem" }, worklist.deliveries[row.id]?.text),
  );
}

function createFilmRow(row) {
  const href = `#/film/${row.id}`;
  return createElement(
    "tr",
    { class: row.urgent && "urgent", onclick: () => navigateTo(href) },
    createElement(
      "td.patient-name",
      createElement("a", { href, "data-key": row.id }, row.patient_name || row.patient_id || row.name),
      createElement("small", joinParts(row.patient_name && row.patient_id, row.drawn && "drawn, not blood")),
    ),
    createElement(
      "td.specimen-name",
      row.accession || row.name,
      createElement("small", row.accession && row.name !== row.accession && row.name),
    ),
    createElement("td.date", formatTime(row.collected || row.created)),
    createFlagsCell(row),
    createElement("td.number.cells", formatNumber(row.white_cells)),
    createElement("td.state", createStatusPill(row.status), createElement("small", describeProgress(row))),
  );
}

function createWelcomeSection(refresh) {
  async function createDemo({ target }) {
    Object.assign(target, { disabled: true, textContent: "Drawing two films…" });
    await postJson("create_demo").finally(() =>
      Object.assign(target, { disabled: false, textContent: "Try the demo" }),
    );
    await refresh();
  }
  const createStep = (heading, text) => createElement("li", createElement("b", heading), text);
  return createElement(
    "section.welcome",
    createElement("h2", "From photos of a blood film to a signed report"),
    createElement(
      "ol",
      createStep(
        "Add a specimen",
        "Enter the patient, then drop photos or a video of the film, or count live from the microscope's camera.",
      ),
      createStep(
        "Review",
        "bloodfilm finds and types the white cells, grades the red cells and counts the platelets. You check and correct.",
      ),
      createStep(
        "Sign",
        "Add a comment, and sign a one-page report. Each signed film helps bloodfilm to learn your lab.",
      ),
    ),
    createElement(
      "div.actions",
      createButton("Add the first specimen", () => showNewSpecimenDialog().then(refresh), { kind: "primary" }),
      createButton("Try the demo", createDemo),
    ),
    createElement(
      "small",
      `Everything stays on this computer, in ${workspace.directory}. For research and teaching; not a medical device.`,
    ),
  );
}

/** Says which films the filter and the search hide, since both persist while the user reviews a film. */
function createFilterNotice(rows, clearFilters) {
  if (view.filter === "all" && !view.search) return null;
  const criteria = joinParts(view.filter !== "all" && formatLabel(view.filter), view.search && `“${view.search}”`);
  const visibleRows = new Set(rows);
  const hiddenRows = worklist.rows.filter((row) => !visibleRows.has(row));
  const urgentCount = hiddenRows.filter((row) => row.urgent).length;
  return createElement(
    "p.notice",
    { id: "active-filter", class: urgentCount > 0 && "warning" },
    `Showing only: ${criteria}. ${formatCount(hiddenRows.length, "film is", "films are")} hidden`,
    urgentCount ? `, ${formatNumber(urgentCount)} urgent.` : ".",
    createButton("Show all", clearFilters),
  );
}

/** @param {AbortSignal} signal */
export function createWorklistScreen(signal) {
  document.title = "Worklist · bloodfilm";
  let rowLimit = PAGE_SIZE;
  const filters = createElement("div.segments", { role: "group", "aria-label": "Status" });
  const notices = createElement("div.stack");
  const sheetNotice = createElement("div.stack");
  const body = createElement("div.stack", createElement("p.nothing", "Opening…"));
  const search = createElement("input.search", {
    type: "search",
    placeholder: "Patient or accession",
    "aria-label": "Search",
    value: view.search,
    oninput: () => updateView({ search: search.value }),
    onkeydown: (event) =>
      event.key === "Enter" &&
      worklist.version &&
      filterRows(view.filter, view.search).length === 1 &&
      body.querySelector("a")?.click(),
  });
  const toolbar = createElement("div.tools", { hidden: true }, filters, search);
  const refresh = () => loadWorklist().then(render);
  const createSpecimen = (picks) => showNewSpecimenDialog(picks).then(refresh);

  function updateView(changes) {
    Object.assign(view, changes);
    rowLimit = PAGE_SIZE;
    render();
  }

  function clearFilters() {
    search.value = "";
    updateView({ filter: "all", search: "" });
  }

  function showMoreRows() {
    rowLimit += 4 * PAGE_SIZE;
    render();
  }

  /** @param {import("./picking.js").Pick[]} picks */
  async function loadSheet([{ file }]) {
    await showSheetDialog(file);
    setChildren(sheetNotice, createSheetNotice());
    await refresh();
  }

  function createFilterButton(filter) {
    const count = filterRows(filter, view.search).length;
    if (["undelivered", "removed"].includes(filter) && !filterRows(filter).length && view.filter !== filter)
      return null;
    return createButton(
      [formatLabel(filter), createElement("small", worklist.version ? formatNumber(count) : "…")],
      () => updateView({ filter }),
      { "aria-pressed": `${view.filter === filter}`, "data-key": filter },
    );
  }

  function createRemovedRow(row) {
    const restore = () => postJson("restore_specimen", { specimen: row.id }).then(refresh);
    return createElement(
      "tr",
      createElement("td.patient-name", describeSpecimen(row)),
      createElement("td.state", createButton("Restore", restore)),
    );
  }

  function createRowsTable(rows) {
    if (!rows.length) return createElement("p.nothing", worklist.version ? "No film matches." : "Opening…");
    const page = rows.slice(0, rowLimit);
    return [
      view.filter === "removed"
        ? createTable("table.worklist", ["Specimen", ""], page.map(createRemovedRow))
        : createTable("table.worklist", COLUMNS, page.map(createFilmRow)),
      rows.length > rowLimit &&
        createElement("p.nothing", createButton(`Show more of the ${formatNumber(rows.length)}`, showMoreRows)),
    ];
  }

  function createNotices() {
    const description = worklist.last_arrangement;
    const undo = () =>
      postJson("undo_arrangement", { description })
        .then(refresh)
        .then(() => showToast("Undone."));
    const undeliveredCount = filterRows("undelivered").length;
    return [
      worklist.error && createElement("p.notice.warning", worklist.error),
      undeliveredCount > 0 &&
        createElement(
          "p.notice.warning",
          `${formatCount(undeliveredCount, "signed result has", "signed results have")} not reached the lab's system.`,
          createButton("Show", () => updateView({ filter: "undelivered" })),
        ),
      worklist.offers_model &&
        createElement(
          "p.notice",
          "Enough films are signed to try a model for this lab.",
          createElement("a", { href: "#/lab/model" }, "See what it would improve"),
        ),
      description &&
        createElement(
          "p.aside",
          `Last change to the list: ${description}`,
          createButton("Undo", undo, { kind: "quiet" }),
        ),
    ];
  }

  function render() {
    if (!worklist) return;
    const rows = filterRows(view.filter, view.search);
    const isEmpty = !worklist.rows.length && !worklist.removed.length;
    toolbar.hidden = isEmpty;
    renderIfChanged(filters, [worklist.version, view], () => FILTERS.map(createFilterButton));
    renderIfChanged(notices, worklist.version, createNotices);
    renderIfChanged(body, [worklist.version, view, rowLimit, rows.slice(0, rowLimit).map(describeProgress)], () =>
      isEmpty ? createWelcomeSection(refresh) : [createFilterNotice(rows, clearFilters), createRowsTable(rows)],
    );
  }

  function handleKeyDown(event) {
    if (event.target.matches("input") || event.ctrlKey || event.metaKey || event.altKey) return;
    const links = [...body.querySelectorAll("tbody a")];
    const moveFocus = (offset) => links[Math.max(0, links.indexOf(document.activeElement) + offset)]?.focus();
    const action = {
      "/": () => search.focus(),
      n: () => createSpecimen(),
      ArrowDown: () => moveFocus(1),
      ArrowUp: () => moveFocus(-1),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    runAction(action);
  }

  const actions = createElement(
    "div.actions",
    createPickButton("Load a details sheet", { accept: SHEET_TYPES, "data-picks": "sheet" }, loadSheet),
    createButton("Export", () => showExportDialog()),
    createButton("New specimen", () => createSpecimen(), { kind: "primary", shortcut: "N" }),
  );
  const header = createElement("div.tools", createElement("h1", "Worklist"), actions);
  const main = createElement("main.page", createElement("div.column", header, toolbar, notices, sheetNotice, body));
  setChildren(sheetNotice, createSheetNotice());
  runAction(async () => {
    // A large archive takes longer to arrive, so the open and the latest films are shown first.
    await loadWorklist(true).then(render);
    if (!worklist.version) await new Promise(requestAnimationFrame).then(refresh);
  });
  startPolling(refresh, () => (worklist?.running.length ? BUSY_POLL_MS : IDLE_POLL_MS), signal);
  return { node: [createAppBar("Worklist"), acceptDrops(main, createSpecimen)], onKey: handleKeyDown };
}
