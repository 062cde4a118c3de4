// The strip with the clinical question, the analyser's counts, and what has changed since the patient's last film.
import { createElement, renderIfChanged, subscribe } from "../dom.js";
import { formatTime, joinParts } from "../format.js";

function createContent(film) {
  const { report, blood_counts, changes } = film.about;
  const { clinical_details, requester, ward } = report.details;
  const createPart = (label, text) =>
    text && createElement("p", createElement("b", label), " ", createElement("bdi", text));
  const changesLink =
    changes &&
    createElement(
      "a",
      { href: film.buildHash("earlier") },
      `Since ${formatTime(changes.date)}${changes.is_signed ? "" : " (not signed)"}`,
    );
  return [
    createPart("Request", joinParts(clinical_details, requester, ward)),
    createPart("Analyser", blood_counts),
    changes && createPart(changesLink, changes.descriptions.join(" · ") || "No clear change"),
  ];
}

export function createRequestStrip(film, signal) {
  const node = createElement("section.request", { "aria-label": "Request", tabindex: 0 });
  subscribe(film, ["about"], signal, () => {
    renderIfChanged(node, [film.about.report.details, film.about.changes], () => createContent(film));
    node.hidden = !node.children.length;
  });
  return node;
}
