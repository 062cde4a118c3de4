// The haematologist's list: open referrals, and reports that wait for a second signature.
import { createAppBar, createFlagChip } from "./bar.js";
import { createElement, createTable, renderIfChanged, runAction, startPolling } from "./dom.js";
import { formatTime, joinParts } from "./format.js";
import { getJson } from "./server.js";

const POLL_INTERVAL_MS = 3000;

function createRow({ event, name, patient_name, patient_id, flags, is_void }) {
  const isReferral = event.action === "referred";
  const href = `#/film/${event.specimen_id}/${isReferral ? "white" : "report"}`;
  const signatureText = is_void ? "Changed since its first signature; it needs both again" : "Second signature";
  return createElement(
    "tr",
    createElement(
      "td",
      createElement("a", { href, dir: "auto" }, patient_name || patient_id || name),
      createElement("small", joinParts(patient_id, name)),
    ),
    createElement("td", { dir: "auto" }, isReferral ? event.detail : createElement("b", signatureText)),
    createElement("td", createElement("ul.flags", flags.filter((flag) => flag.level !== "note").map(createFlagChip))),
    createElement("td", event.author, createElement("small", formatTime(event.time))),
  );
}

export function createReferralsScreen(signal) {
  const body = createElement("div.card");
  async function refresh() {
    const rows = await getJson("list_referrals");
    renderIfChanged(body, rows, () =>
      rows.length
        ? createTable("table.plain.events", ["Patient", "Question", "Flags", "From"], rows.map(createRow))
        : createElement("p.nothing", "No film waits for a haematologist."),
    );
  }
  document.title = "Referred · bloodfilm";
  runAction(refresh);
  startPolling(refresh, () => POLL_INTERVAL_MS, signal);
  const column = createElement("div.column", createElement("h1", "For a haematologist"), body);
  return { node: [createAppBar("Referred"), createElement("main.page", column)] };
}
