// Adapting a model to the lab's signed films, reviewing the candidate, and activating it.
import { createButton, createElement, createTable, renderIfChanged, startPolling } from "../dom.js";
import { getJson, postJson } from "../server.js";
import { formatCount, formatLabel, formatNumber, formatSentence } from "../format.js";
import { createCalibrationCard } from "./calibration.js";

/** @typedef {(route: string) => () => Promise<void>} CreateAction Returns a handler that posts to `route`. */

const POLL_MS = 700;

function createChangesTable(changes) {
  const createRow = ([metric, cellCount, before, after]) =>
    createElement(
      "tr",
      createElement("td", formatLabel(metric)),
      createElement("td", formatNumber(cellCount)),
      createElement("td", before),
      createElement("td", createElement("b", after)),
    );
  return (
    changes.length > 0 &&
    createTable(
      "table.plain",
      ["Measured on your cells", "Cells", "Bundled model", "New model"],
      changes.map(createRow),
    )
  );
}

/**
 * @param {any} candidate
 * @param {CreateAction} createAction
 */
function createCandidateCard(candidate, createAction) {
  return createElement(
    "div.card.stack",
    { id: "candidate" },
    createElement(
      "h2",
      candidate.is_better ? "A model for this lab would do better" : "Learning did not help, so there is no new model",
    ),
    createElement("p", candidate.summary),
    createChangesTable(candidate.changes),
    candidate.advice.length > 0 &&
      createElement(
        "ul",
        candidate.advice.map((text) => createElement("li", text)),
      ),
    candidate.is_better &&
      createElement(
        "div.actions",
        candidate.is_active
          ? createElement("p.notice.done", "New specimens use it.")
          : createButton("Use it for new specimens", createAction("activate_model"), { kind: "primary" }),
      ),
  );
}

/**
 * @param {any} status The response of `get_model_status`.
 * @param {CreateAction} createAction
 */
function createAdaptationCard({ signed_film_count, min_film_count, progress, error }, createAction) {
  const hasEnoughFilms = signed_film_count >= min_film_count;
  const buttonOptions = { kind: hasEnoughFilms ? "primary" : "", disabled: !signed_film_count };
  return createElement(
    "div.card.stack",
    createElement("h2", "A model of your own"),
    createElement(
      "p",
      "A model of your own also learns your classes, subtypes and attributes from the signed films, and can be copied to another computer. It is tested first.",
    ),
    createElement(
      "p",
      `${formatCount(signed_film_count, "film")} signed. `,
      !hasEnoughFilms && `It is worth trying from about ${min_film_count}.`,
    ),
    error && createElement("p.problem", { role: "alert" }, formatSentence(error)),
    progress
      ? createElement("progress", { max: progress[1] || 1, value: progress[0] || null, "aria-label": "Learning" })
      : createElement(
          "div.actions",
          createButton("See what it would improve", createAction("start_adaptation"), buttonOptions),
        ),
  );
}

/**
 * @param {any} status The response of `get_model_status`.
 * @param {CreateAction} createAction
 */
function createActiveModelCard({ active_model, previous_model }, createAction) {
  return createElement(
    "div.card.stack",
    { id: "active-model" },
    createElement("h2", "Model in use"),
    createElement(
      "p",
      "New specimens are analysed with ",
      createElement("b", active_model),
      ". Each earlier specimen keeps its own model.",
    ),
    previous_model &&
      createElement("div.actions", createButton(`Undo: go back to ${previous_model}`, createAction("revert_model"))),
  );
}

/** @param {AbortSignal} signal */
export async function createModelSection(signal) {
  const node = createElement("div.stack");
  const createAction = (route) => () => postJson(route).then(render);

  async function render() {
    const [status, versions] = await Promise.all([getJson("get_model_status"), getJson("list_calibrations")]);
    renderIfChanged(node, [status, versions], () => [
      createCalibrationCard(versions, render),
      createActiveModelCard(status, createAction),
      createAdaptationCard(status, createAction),
      status.candidate && createCandidateCard(status.candidate, createAction),
    ]);
  }

  await render();
  startPolling(render, () => POLL_MS, signal);
  return node;
}
