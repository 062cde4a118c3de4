// The History tab: who did what to this film, and when.
import { createButton, createElement, createTable, renderIfChanged, runAction, startPolling } from "../dom.js";
import { formatLabel, formatTime } from "../format.js";
import { getJson, saveResponse, sendRequest } from "../server.js";

const POLL_INTERVAL_MS = 3000;
const ACTION_LABELS = { first_signed: "First signature", amended: "Amendment opened" };

const createRow = ({ time, author, action, detail }) =>
  createElement(
    "tr",
    createElement("td.date", formatTime(time)),
    createElement("td", author || createElement("span.soft", "No account")),
    createElement("td.date", ACTION_LABELS[action] ?? formatLabel(action)),
    createElement("td", { dir: "auto" }, detail),
  );

export function createHistoryTab(film, signal) {
  const query = { specimen: film.id };
  const body = createElement("div.card");
  async function refresh() {
    const entries = await getJson("get_history", query);
    renderIfChanged(body, entries.length, () =>
      createTable("table.plain.events", ["When", "Who", "What", "Detail"], entries.toReversed().map(createRow)),
    );
  }
  const exportHistory = async () =>
    saveResponse(await sendRequest("export_history", query), `${film.about.name} history.csv`);
  const tools = createElement(
    "div.tools",
    createElement("p.soft", "Newest first. Nobody can change or delete a line."),
    createButton("Export the history", exportHistory),
  );
  runAction(refresh);
  startPolling(refresh, () => POLL_INTERVAL_MS, signal);
  const attributes = { tabindex: 0, role: "region", "aria-label": "History" };
  return { node: createElement("div.page", attributes, createElement("div.column.narrow", tools, body)) };
}
