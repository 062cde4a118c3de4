// Comparing bloodfilm's counts with the lab's manual counts. The server keeps the latest result.
import { createButton, createElement, navigateTo, setChildren } from "../dom.js";
import { acceptDrops, createPickButton, SHEET_TYPES } from "../picking.js";
import { buildUrl, getJson, putFile, saveResponse, sendRequest } from "../server.js";
import { formatCount, formatSentence, formatTime } from "../format.js";

/** Redirects the framed page's links from the report files of discordant films to those films' screens. */
function interceptReportLinks({ target: frame }) {
  frame.contentDocument?.addEventListener("click", (event) => {
    const [, specimenId] = event.target.closest("a")?.href.match(/(\w+)\.html$/) ?? [];
    if (!specimenId) return;
    event.preventDefault();
    navigateTo(`#/film/${specimenId}`);
  });
}

function createResult({ film_count, notes, sheet_name, time }) {
  const download = async () => saveResponse(await sendRequest("get_validation_archive"), "bloodfilm-validation.zip");
  const heading = createElement(
    "h2",
    `${formatCount(film_count, "film")} compared`,
    createElement("small", `${sheet_name}, ${formatTime(time)}`),
  );
  return [
    createElement("div.tools", heading, createButton("Save the page and its tables", download)),
    notes.map((note) => createElement("p.notice.warning", formatSentence(note))),
    createElement("iframe.document", {
      title: "Validation",
      src: buildUrl("get_validation_page"),
      onload: interceptReportLinks,
    }),
  ];
}

export async function createValidationSection() {
  const status = createElement("p", { role: "status" });
  const result = createElement("div.stack");

  async function loadResult() {
    const { summary } = await getJson("get_validation");
    setChildren(result, summary && createResult(summary));
  }

  /** @param {import("../picking.js").Pick[]} picks */
  async function runValidation([{ file }]) {
    setChildren(status, "Comparing…");
    try {
      await putFile("run_validation", { name: file.name }, file);
      await loadResult();
      setChildren(status);
    } catch (error) {
      if (!error.isUserFacing) throw error;
      setChildren(status, createElement("span.problem", error.message));
    }
  }

  const pickButton = createPickButton(
    "Choose a sheet",
    { accept: SHEET_TYPES, "data-picks": "manual" },
    runValidation,
    { kind: "primary" },
  );
  await loadResult();
  return [
    createElement(
      "div.card.stack",
      createElement(
        "p",
        "Before you rely on bloodfilm, count some films by hand as well, and compare. The sheet needs a column named specimen, a column for each type with its percentage or count, and perhaps cells_counted.",
      ),
      acceptDrops(
        createElement(
          "div.drop-zone",
          createElement("p", "Drop a CSV or Excel sheet of manual counts here"),
          pickButton,
          status,
        ),
        runValidation,
      ),
    ),
    result,
  ];
}
