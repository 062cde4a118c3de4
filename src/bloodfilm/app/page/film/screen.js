// The review screen of one film: its header, and a tab for each part of the review.
import {
  createElement,
  navigateTo,
  renderIfChanged,
  runAction,
  setChildren,
  showToast,
  startPolling,
  subscribe,
} from "../dom.js";
import { showAddFilesDialog } from "../intake.js";
import { acceptDrops } from "../picking.js";
import { workspace } from "../server.js";
import { formatNumber } from "../format.js";
import { findAdjacentSpecimen } from "../worklist.js";
import { createAmendmentStrip } from "./amendment.js";
import { createConsultationStrip } from "./consultation.js";
import { createChecklistTab } from "./checklist.js";
import { createEarlierTab } from "./earlier.js";
import { createFieldsTab } from "./fields.js";
import { Film } from "./film.js";
import { createFlagStrip } from "./flags.js";
import { createPatientBar } from "./header.js";
import { showShortcutsDialog } from "./help.js";
import { createHistoryTab } from "./history.js";
import { createLiveTab } from "./live.js";
import { createParasiteTab, createPlateletTab, createRedCellTab } from "./objects.js";
import { createProgressStrip } from "./progress.js";
import { createReportTab } from "./report.js";
import { createRequestStrip } from "./request.js";
import { createWhiteTab } from "./white.js";

/**
 * `create(film, signal, itemId)` returns { node, start?(), getKeyAction?(event), shortcuts? }.
 * @type {Record<string, {label: string, create: Function, getCount?: (about: any) => number, isUrgent?: boolean}>}
 */
const TABS = {
  white: { label: "White cells", create: createWhiteTab, getCount: ({ report }) => report.differential.white_cells },
  red: { label: "Red cells", create: createRedCellTab, getCount: ({ report }) => report.red?.assessed },
  platelets: { label: "Platelets", create: createPlateletTab, getCount: ({ report }) => report.red?.platelets.count },
  parasites: {
    label: "Parasites",
    create: createParasiteTab,
    getCount: ({ report }) => report.red?.parasites.suspects,
    isUrgent: true,
  },
  findings: { label: "Findings", create: createChecklistTab },
  fields: {
    label: "Fields",
    create: createFieldsTab,
    getCount: ({ images }) => images.filter((image) => image.kind).length,
  },
  live: { label: "Live count", create: createLiveTab },
  earlier: { label: "Earlier films", create: createEarlierTab, getCount: (about) => about.other_film_count },
  report: { label: "Report", create: createReportTab },
  history: { label: "History", create: createHistoryTab },
};
const BUSY_POLL_INTERVAL_MS = 400;
const IDLE_POLL_INTERVAL_MS = 1500;
const REPEATABLE_KEYS = /^(Arrow.*|Page.*|[-+=])$/; // any other key acts once, however long it is held

const listTabNames = () => Object.keys(TABS).filter((name) => workspace.account || name !== "history");

function createTabLinks(film, currentName) {
  return listTabNames().map((name) => {
    const { label, getCount, isUrgent } = TABS[name];
    const count = getCount?.(film.about);
    const attributes = { href: film.buildHash(name), "aria-current": name === currentName && "page", "data-key": name };
    return createElement(
      "a",
      attributes,
      label,
      count > 0 && createElement("small", { class: isUrgent && "urgent" }, formatNumber(count)),
    );
  });
}

/** Whether a key event belongs to the focused control. */
function isControlKey({ target, key, ctrlKey, metaKey }) {
  if (key === "Enter" && (ctrlKey || metaKey)) return false;
  if (document.activeElement.matches("textarea, input:not([type=checkbox], [type=radio]), select")) return true;
  return target.matches("button, a, summary, input") && (key === "Enter" || key === " ");
}

export function createFilmScreen(id, signal) {
  const film = new Film(id, signal);
  const tabLinks = createElement("nav.tabs", { "aria-label": "Parts of the review" });
  const tabContainer = createElement("main.tab");
  const node = createElement("div.film", createElement("main.empty", createElement("p", "Opening…")));
  let pathSegments = [];
  let tab = null;
  let tabController = new AbortController();
  let isLeaving = false;

  const getTabName = () => (listTabNames().includes(pathSegments[0]) ? pathSegments[0] : "white");
  const renderTabLinks = () =>
    renderIfChanged(tabLinks, [getTabName(), film.version], () => createTabLinks(film, getTabName()));
  const showShortcuts = () => showShortcutsDialog(tab.shortcuts);

  function open(...segments) {
    pathSegments = segments;
    if (!tabContainer.isConnected) return;
    tabController.abort();
    tabController = new AbortController();
    tab = TABS[getTabName()].create(film, tabController.signal, decodeURIComponent(segments[1] ?? ""));
    setChildren(tabContainer, tab.node);
    renderTabLinks();
    tabLinks.querySelector("[aria-current]").scrollIntoView({ block: "nearest", inline: "center" });
    tab.start?.();
  }

  /** Keys are ignored between requesting another specimen and showing it. */
  async function moveBySpecimens(offset) {
    isLeaving = true;
    const otherId = await findAdjacentSpecimen(id, offset).finally(() => (isLeaving = false));
    if (signal.aborted) return;
    if (otherId && otherId !== id) navigateTo(`#/film/${otherId}`);
    else showToast("There is no other specimen.");
  }

  function moveByTabs(offset) {
    const names = listTabNames();
    navigateTo(film.buildHash(names.at((names.indexOf(getTabName()) + offset) % names.length)));
  }

  function getCommonKeyAction({ key, ctrlKey, metaKey }) {
    const undo = () => film.undo();
    if (ctrlKey || metaKey) return { z: undo, Enter: () => navigateTo(film.buildHash("report", "sign")) }[key];
    return {
      z: undo,
      "[": () => moveBySpecimens(-1),
      "]": () => moveBySpecimens(1),
      ",": () => moveByTabs(-1),
      ".": () => moveByTabs(1),
      "?": showShortcuts,
      q: () => navigateTo("#/"),
    }[key.toLowerCase()];
  }

  function onKey(event) {
    if (isLeaving) return event.preventDefault();
    if (!tab || (event.altKey && !"[]".includes(event.key)) || isControlKey(event)) return;
    const action = tab.getKeyAction?.(event) ?? getCommonKeyAction(event);
    if (!action) return;
    event.preventDefault();
    if (!event.repeat || REPEATABLE_KEYS.test(event.key)) runAction(action);
  }

  function mount() {
    if (signal.aborted || tabContainer.isConnected) return;
    const header = [
      createPatientBar(film, signal, showShortcuts),
      createRequestStrip(film, signal),
      createFlagStrip(film, signal),
      tabLinks,
    ];
    if (workspace.account) header.push(createConsultationStrip(film, signal));
    setChildren(node, header, createAmendmentStrip(film, signal), createProgressStrip(film, signal), tabContainer);
    subscribe(film, ["about"], signal, renderTabLinks);
    open(...pathSegments);
  }

  /** The specimen may have been removed or merged in another tab. An unreachable server leaves the screen as it is. */
  function handleSyncError(error) {
    if (!error.isUserFacing) throw error;
    if (error.retryable && tabContainer.isConnected) return;
    tabController.abort();
    tab = null;
    const backLink = createElement("a", { href: "#/" }, "Back to the worklist");
    setChildren(node, createElement("main.empty", createElement("h1", error.message), backLink));
  }

  const refresh = async () => film.isSyncScheduled || film.sync().then(mount, handleSyncError);
  document.title = "bloodfilm";
  acceptDrops(node, (picks) => tab && showAddFilesDialog(film, picks));
  signal.addEventListener("abort", () => tabController.abort());
  refresh();
  startPolling(refresh, () => (film.run?.active ? BUSY_POLL_INTERVAL_MS : IDLE_POLL_INTERVAL_MS), signal);
  return { node, open, onKey };
}
