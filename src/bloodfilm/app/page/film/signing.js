// The signing form, with the list of what still blocks signing.
import {
  createButton,
  createElement,
  createField,
  navigateTo,
  renderIfChanged,
  runAction,
  setChildren,
  showToast,
  subscribe,
} from "../dom.js";
import { ApiError, postJson, workspace } from "../server.js";
import { transfers, uploadEvents } from "../uploads.js";
import { formatCount, formatTime } from "../format.js";
import { findAdjacentSpecimen } from "../worklist.js";
import { createFlagReviews, createPurposeSelect } from "./assessment.js";
import { describeBlastLikeCells, measureProgress } from "./differential.js";

const SIGNER_STORAGE_KEY = "bloodfilm signer";
const REJECTED_EDIT_MESSAGE = "A change was not saved: see the red line at the top";

/** @returns {{text: string, isBlocking: boolean, href?: string}[]} */
function listOpenItems(film) {
  const { unseenCount, undecidedCount, blastLikeCount } = measureProgress(film);
  const { red, checklist } = film.about.report;
  const suspectCount = red?.parasites.suspects;
  const isBusy = film.run.active || transfers.get(film.id)?.active;
  const href = film.buildHash("white", "next");
  const blockers = [
    isBusy && { text: "The analysis is still running" },
    !isBusy && film.run.waiting > 0 && { text: `${formatCount(film.run.waiting, "file")} not analysed yet` },
    ...(isBusy ? [] : film.about.obstacles.map((text) => ({ text: text[0].toUpperCase() + text.slice(1) }))),
    film.rejectedEdits.length > 0 && { text: REJECTED_EDIT_MESSAGE },
    undecidedCount > 0 && { text: `${formatCount(undecidedCount, "possible blast")} to decide`, href },
    unseenCount > 0 && { text: `${formatCount(unseenCount, "cell")} not seen yet`, href },
    suspectCount > 0 && {
      text: `${formatCount(suspectCount, "parasite suspect")} to decide`,
      href: film.buildHash("parasites"),
    },
  ];
  const { confirmed = 0, species = [], is_search_open = false } = red?.parasites ?? {};
  const reminders = [
    blastLikeCount > 0 && { text: describeBlastLikeCells(blastLikeCount), href },
    confirmed > 0 &&
      (!species.length || is_search_open) && {
        text: species.length ? "The parasite search is not marked as complete" : "No parasite species is given",
        href: film.buildHash("parasites"),
      },
    ...checklist
      .filter(({ evidence, reviewed, suggested }) => evidence.length && ["", "none"].includes(reviewed || suggested))
      .map(({ label }) => ({
        text: `${label}: a cell is pinned, but no grade is given`,
        href: film.buildHash("findings"),
      })),
    film.about.consultation?.flags_to_countersign.length > 0 && {
      text: "This report needs two signatures, one of them a haematologist's",
    },
  ];
  return [
    ...blockers.filter(Boolean).map((item) => ({ ...item, isBlocking: true })),
    ...reminders.filter(Boolean).map((item) => ({ ...item, isBlocking: false })),
  ];
}

const createOpenItem = ({ text, isBlocking, href = "" }) =>
  createElement("li", { class: isBlocking && "blocks" }, href ? createElement("a", { href }, text) : text);

async function navigateToNextFilm(film) {
  const id = await findAdjacentSpecimen(film.id, 1, true);
  navigateTo(id ? `#/film/${id}` : "#/");
  if (!id) showToast("No other film waits.");
}

function createSignatureStatus(film) {
  const signature = film.about.signatures.at(-1);
  if (!film.isSealed) return createElement("h2", signature ? `Sign version ${signature.version + 1}` : "Sign");
  return [
    createElement(
      "p.notice.done",
      createElement("b", `Signed by ${signature.name}`),
      `${formatTime(signature.time)} · version ${signature.version}`,
    ),
    createButton("Next film", () => navigateToNextFilm(film), { kind: "primary" }),
  ];
}

/** `getDisplayedToken` returns the token of the report on the screen, which is the only one that can be signed. */
export function createSigningForm(film, signal, getDisplayedToken) {
  const openItemList = createElement("ul.points");
  const decisions = createElement("div.stack.close");
  const status = createElement("div.stack.close", { id: "signed" });
  const errorMessage = createElement("p.problem", { role: "alert" });

  const nameInput = createElement("input", {
    name: "name",
    required: true,
    value: workspace.account?.name ?? sessionStorage.getItem(SIGNER_STORAGE_KEY),
    readonly: Boolean(workspace.account),
  });
  const submitButton = createElement("button.primary", "Sign this report");
  const content = [openItemList, decisions, createField("Your name", nameInput), submitButton, errorMessage];
  const form = createElement("form.stack.close", { onsubmit }, content);
  let isSigning = false;

  function onsubmit(event) {
    event.preventDefault();
    if (!isSigning) runAction(signReport);
  }

  async function signReport() {
    const token = getDisplayedToken(); // before any pending edit arrives and a new report loads
    isSigning = true;
    try {
      await film.flush();
      if (film.rejectedEdits.length) throw new ApiError(`${REJECTED_EDIT_MESSAGE}.`);
      if (token !== film.about.token) throw new ApiError("The report has just changed. Read it again, then sign.");
      await postJson("sign_report", { specimen: film.id, name: nameInput.value, token });
      sessionStorage.setItem(SIGNER_STORAGE_KEY, nameInput.value);
      setChildren(errorMessage);
      await film.sync();
      status.querySelector("button")?.focus();
    } catch (error) {
      if (!error.isUserFacing) throw error;
      setChildren(errorMessage, error.message);
    } finally {
      isSigning = false;
    }
  }

  function render() {
    const openItems = listOpenItems(film);
    renderIfChanged(openItemList, openItems, () => openItems.map(createOpenItem));
    const { flag_reviews, purpose, details } = film.about.report;
    const isIdentified = Boolean(details.patient_id || details.patient_name || details.accession || film.about.drawn);
    renderIfChanged(decisions, [flag_reviews, purpose, isIdentified, film.hasUnsavedEdits], () => [
      createFlagReviews(film),
      (purpose || !isIdentified) && createPurposeSelect(film),
    ]);
    renderIfChanged(status, [film.about.status, film.about.signatures], () => createSignatureStatus(film));
    form.hidden = film.isSealed;
    const isOutdated = getDisplayedToken() !== film.about.token || film.hasUnsavedEdits;
    submitButton.disabled = isOutdated || openItems.some(({ isBlocking }) => isBlocking);
  }

  uploadEvents.addEventListener("change", render, { signal });
  subscribe(film, ["about"], signal, render);
  return { node: createElement("div.stack.close", status, form), render, focus: () => nameInput.focus() };
}
