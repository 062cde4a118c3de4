// The Report tab: the report as it will be printed, with the comment and the signing form beside it.
import { createButton, createElement, renderIfChanged, runAction, subscribe } from "../dom.js";
import { buildUrl, saveResponse, sendRequest, workspace } from "../server.js";
import { formatTime } from "../format.js";
import { createSigningForm } from "./signing.js";

const AUTOSAVE_DELAY_MS = 500;

function createCommentEditor(film, signal) {
  const maxLength = film.catalog.max_comment_length;
  const getSavedText = () => film.applyPatch({ id: "comment", text: film.about.report.comment }).text;
  const attributes = { id: "comment", rows: 4, maxlength: maxLength, dir: "auto", oninput: scheduleSave, onblur: save };
  const textarea = createElement("textarea", attributes);
  let saveTimer = null;
  let baseRevision; // the revision at which the textarea last matched the saved comment

  function save() {
    if (saveTimer === null) return;
    clearTimeout(saveTimer);
    saveTimer = null;
    const text = textarea.value;
    const options = { previous: { comment: { text: getSavedText() } }, baseRevision };
    // The label has the text, so that the user can recover it if the edit is rejected.
    runAction(() => film.edit("set_comment", { text }, `the comment “${text}”`, { comment: { text } }, options));
  }

  function scheduleSave() {
    clearTimeout(saveTimer);
    saveTimer = setTimeout(save, AUTOSAVE_DELAY_MS);
  }

  function appendPhrase(phrase) {
    textarea.value = `${textarea.value.trimEnd()} ${phrase}`.trimStart().slice(0, maxLength);
    scheduleSave();
    save();
  }

  function render() {
    textarea.readOnly = phrases.hidden = film.isSealed;
    if (saveTimer !== null) return;
    baseRevision = film.about.revision;
    // The server trims comments, which must not remove a trailing space while the user is typing.
    if (textarea.value.trim() !== getSavedText().trim()) textarea.value = getSavedText();
  }

  const phraseButtons = workspace.phrases.map((phrase) => createButton(phrase, () => appendPhrase(phrase)));
  const phrases = createElement("div.phrases", { role: "group", "aria-label": "Standard phrases" }, phraseButtons);
  signal.addEventListener("abort", save);
  addEventListener("pagehide", save, { signal });
  textarea.addEventListener("keydown", (event) => event.key === "Escape" && textarea.blur());
  subscribe(film, ["about"], signal, render);
  return createElement(
    "div.stack.close",
    createElement("h2", createElement("label", { for: "comment" }, "Comment")),
    textarea,
    phrases,
  );
}

function createVersionList(film) {
  function createEntry({ version, name, time, reason, has_report }) {
    const href = buildUrl("get_signed_report", { specimen: film.id, version });
    const label = `Version ${version}`;
    const link = has_report ? createElement("a", { href, target: "_blank" }, label) : label;
    return createElement(
      "li",
      link,
      ` · ${name}, ${formatTime(time)}`,
      reason && createElement("small", `Amended: ${reason}`),
    );
  }
  const entries = film.about.signatures.toReversed().map(createEntry);
  return entries.length > 0 && [createElement("h2", "Signed versions"), createElement("ul.versions", entries)];
}

export function createReportTab(film, signal, section) {
  const paper = createElement("div.paper");
  const versions = createElement("div.stack.close");
  let displayedToken = null;
  let requestedVersion = null;
  const signingForm = createSigningForm(film, signal, () => displayedToken);

  /** The new frame loads behind the old one, so that nothing flickers while a comment is typed. */
  function loadReport() {
    const { token } = film.about;
    const frame = createElement("iframe", {
      title: "The report",
      src: buildUrl("get_report", { specimen: film.id, token }),
    });
    frame.addEventListener("load", () => {
      if (frame.nextSibling) return frame.remove();
      if (!frame.contentDocument?.querySelector(".sheet")) {
        requestedVersion = null;
        return frame.remove();
      }
      frame.contentWindow.scrollTo(0, paper.firstChild.contentDocument?.defaultView.scrollY ?? 0); // null if it failed
      while (frame.previousSibling) frame.previousSibling.remove();
      displayedToken = token;
      signingForm.render();
    });
    paper.append(frame);
  }

  function render() {
    // The links contain the server's token, which changes when it restarts.
    renderIfChanged(versions, [film.about.signatures, buildUrl("get_signed_report")], () => createVersionList(film));
    if (requestedVersion === film.version) return;
    requestedVersion = film.version;
    loadReport();
  }

  async function printReport() {
    await film.flush();
    if (displayedToken === film.about.token) paper.firstChild.contentWindow.print();
    else paper.lastChild.addEventListener("load", ({ target }) => target.contentWindow?.print());
  }

  async function downloadReport() {
    await film.flush();
    const response = await sendRequest("get_report", { specimen: film.id, token: film.about.token });
    await saveResponse(response, `${film.about.name}.html`);
  }

  function start() {
    subscribe(film, ["about"], signal, render);
    if (section === "sign") signingForm.focus();
  }

  const actions = createElement(
    "div.actions",
    createButton("Print", printReport, { shortcut: "P" }),
    createButton("Save a copy", downloadReport),
  );
  const content = [signingForm.node, actions, createCommentEditor(film, signal), versions];
  const sidePanel = createElement("section.side.signing", { "aria-label": "Comment and signature" }, content);
  const getKeyAction = ({ key }) => (key.toLowerCase() === "p" ? printReport : undefined);
  return { node: createElement("div.panes.two", paper, sidePanel), start, getKeyAction, shortcuts: [["P", "Print"]] };
}
