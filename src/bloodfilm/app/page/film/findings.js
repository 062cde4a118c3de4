// The summaries of red cells, platelets and parasites, with grades to accept or overrule.
import { createButton, createElement, createTable } from "../dom.js";
import { formatCount, formatLabel, formatNumber } from "../format.js";
import { createFilmCheckboxes, createFilmNumberField, createFilmSelect } from "./assessment.js";
import { listEntries, setGrades } from "./checklist.js";
import { createEditSelect } from "./controls.js";

const ACCEPT_SUGGESTION = "";
const PLATELET_LEVELS = ["low", "normal", "high"];

function createGradeSelect(film, entry) {
  const { finding, label, reviewed, suggested } = entry;
  const suggestion = new Option(formatLabel(suggested) || "Too few cells", ACCEPT_SUGGESTION);
  const gradeOptions = film.catalog.grades.map((grade) => new Option(`${formatLabel(grade)} (mine)`, grade));
  const options = [
    createElement("optgroup", { label: "Accept the suggestion" }, suggestion),
    createElement("optgroup", { label: "Overrule it" }, gradeOptions),
  ];
  const attributes = {
    class: `grade ${reviewed || suggested || "none"}`,
    "aria-label": `Grade of ${label}`,
    "data-key": `grade ${finding}`,
    disabled: film.isSealed,
  };
  return createEditSelect(attributes, options, reviewed, (value) => setGrades(film, [entry], value));
}

/** Creates a table of the findings of `lineage` that the model measured. The Findings tab has the others. */
function createGradeTable(film, lineage, moveToFinding) {
  function createRow(entry) {
    const { finding, label, count, assessed } = entry;
    const percent = film.about.report.red.findings.find((row) => row.finding === finding)?.percent;
    const limits =
      percent && `${count} of ${assessed}; 95% limits ${percent.low.toFixed(1)}–${percent.high.toFixed(1)}`;
    const hasShare = percent && count > 0 && entry.suggested; // with too few cells nothing is suggested
    const heading = film.objectTotals[finding]
      ? createButton(label, () => moveToFinding(finding), { kind: "plain" })
      : label;
    return createElement(
      "tr",
      { "data-finding": finding, class: !count && !entry.reviewed && "zero" },
      createElement("th", { scope: "row" }, heading),
      createElement("td", { title: limits }, hasShare ? `${percent.value.toFixed(1)}%` : formatNumber(count)),
      createElement("td", createGradeSelect(film, entry)),
    );
  }
  const entries = listEntries(film).filter((entry) => entry.lineage === lineage && entry.count !== null);
  return entries.length > 0 && createTable("table.differential", ["Finding", "Found", "Grade"], entries.map(createRow));
}

const createFactList = (pairs) =>
  createElement(
    "dl.facts",
    pairs.map(([name, value]) => [createElement("dt", name), createElement("dd", value)]),
  );

function formatEstimate(estimate, digits) {
  if (!estimate) return "–";
  return `${estimate.value.toFixed(digits)} (${estimate.low.toFixed(digits)}–${estimate.high.toFixed(digits)})`;
}

export function createRedCellSummary(film, moveToFinding) {
  const { red } = film.about.report;
  return [
    createElement(
      "h2",
      "Red cells",
      createElement("small", `${formatNumber(red.assessed)} of ${formatNumber(red.red_cells)} assessed`),
    ),
    red.cells_needed > 0 &&
      createElement("p.notice.warning", `Too few cells to grade in full: ${film.about.red_shortfall}.`),
    createGradeTable(film, "red_cell", moveToFinding),
    createElement(
      "small",
      "Signing accepts each suggested grade that you leave. The rest of the checklist is under ",
      createElement("a", { href: film.buildHash("findings") }, "Findings"),
      ".",
    ),
  ];
}

export function createPlateletSummary(film, moveToFinding) {
  const { red, details } = film.about.report;
  const { count, per_1000_red, estimate, level, clumps, has_graded_clumps, is_overruled } = red.platelets;
  const { reviewed_estimate, analyser_count, comparison, needs_red_count } = red.platelets;
  const isClumped = clumps > 0 || has_graded_clumps;
  const reason = needs_red_count ? "Normal unless the patient is anaemic" : "Too few red cells to judge";
  const result = formatLabel(level) || (isClumped ? "Clumps void any estimate" : reason);
  const levelOptions = [["", "As counted"], ...PLATELET_LEVELS.map((name) => [name, formatLabel(name)])];
  return [
    createElement("h2", "Platelets", createElement("small", `${formatNumber(count)} seen`)),
    createElement("p.verdict", { class: (isClumped || level === "low") && "problem" }, result),
    createFactList([
      ["Per 1,000 red cells", formatEstimate(per_1000_red, 0)],
      ["Estimate, 10⁹/L", reviewed_estimate ? `${reviewed_estimate} (mine)` : formatEstimate(estimate, 0)],
      ["Analyser, 10⁹/L", `${analyser_count ?? "–"}`],
    ]),
    comparison === "agrees" && createElement("p.notice.done", "The film agrees with the analyser."),
    !["", "agrees"].includes(comparison) &&
      createElement("p.notice.warning", `The film looks ${comparison} than the analyser's count.`),
    !(details.rbc || details.hb) &&
      createElement("small", "Enter the red count or haemoglobin under Details to get an estimate in 10⁹/L."),
    createGradeTable(film, "platelet", moveToFinding),
    createFilmNumberField(film, "platelet_estimate", reviewed_estimate, "My estimate, 10⁹/L"),
    !reviewed_estimate && createFilmSelect(film, "platelet_level", is_overruled ? level : "", "Level", levelOptions),
  ];
}

function createMalariaForm(film, { is_search_open, species, stages, reviewed_percent }) {
  const { parasite_species, parasite_stages } = film.catalog;
  const createGroup = (legend, checkboxes) =>
    createElement("fieldset", createElement("legend", legend), createElement("div.choices", checkboxes));
  return [
    createGroup("Species", createFilmCheckboxes(film, "parasite_species", species, parasite_species)),
    createGroup("Stages", createFilmCheckboxes(film, "parasite_stages", stages, parasite_stages)),
    createFilmCheckboxes(film, "parasite_search", is_search_open ? [] : ["complete"], {
      complete: "The search is complete",
    }),
    createFilmNumberField(film, "parasitaemia", reviewed_percent, "My own parasitaemia, %"),
  ];
}

export function createParasiteSummary(film) {
  const { parasites } = film.about.report.red;
  const { examined, suspects, confirmed, rejected, parasitaemia_percent, is_search_open } = parasites;
  const unconfirmedResult = suspects ? `${formatCount(suspects, "suspect")} to decide` : "No suspect left";
  const result = confirmed ? `${formatCount(confirmed, "infected cell")} confirmed` : unconfirmedResult;
  const parasitaemiaLabel = suspects || is_search_open ? "Parasitaemia, at least, %" : "Parasitaemia, %";
  const stageNames = parasites.suggested_stages.map((stage) => film.catalog.parasite_stages[stage]);
  return [
    createElement("h2", "Parasites", createElement("small", `${formatNumber(examined)} red cells searched`)),
    createElement("p.verdict", { class: confirmed + suspects > 0 && "problem" }, result),
    stageNames.length > 0 && createElement("p", `Suggested stages: ${stageNames.join(", ")}.`),
    confirmed > 0
      ? [
          createFactList([
            ["Confirmed", formatNumber(confirmed)],
            ["Rejected", formatNumber(rejected)],
            [parasitaemiaLabel, formatEstimate(parasitaemia_percent, 2)],
          ]),
          createMalariaForm(film, parasites),
        ]
      : createElement("small", "Only confirmed cells count. A thin film cannot exclude malaria."),
  ];
}
