// The strip that says that a film is signed or under amendment, and the dialogs that open and discard an amendment.
import { showFormDialog } from "../dialogs.js";
import { createButton, createElement, createField, renderIfChanged, showToast, subscribe } from "../dom.js";
import { postJson } from "../server.js";
import { formatTime } from "../format.js";

function showOpenDialog(film) {
  const { version } = film.about.signatures.at(-1);
  const text = createElement(
    "p",
    `Version ${version} stays the result until you sign the amendment. The reason is kept with the new version.`,
  );
  const input = createElement("input", { name: "reason", required: true, autofocus: true, dir: "auto" });
  async function submit({ reason }) {
    await film.flush(); // an edit that was made before signing must not arrive in the amendment
    await postJson("open_amendment", { specimen: film.id, reason });
    await film.sync();
  }
  return showFormDialog(
    `Amend the report of ${film.patient}`,
    [text, createField("Reason", input)],
    "Open the amendment",
    submit,
  );
}

function showDiscardDialog(film) {
  const { signatures, revision } = film.about;
  const { version } = signatures.at(-1);
  const text = createElement(
    "p",
    `Every change since version ${version} was signed is taken back, and the film is sealed again.`,
  );
  async function submit() {
    await film.flush();
    await postJson("discard_amendment", { specimen: film.id, base_revision: revision });
    await film.sync();
    showToast(`The amendment is discarded. Version ${version} stands.`);
  }
  return showFormDialog("Discard the amendment", text, "Discard it", submit);
}

function createContent(film) {
  const { amendment, signatures } = film.about;
  const signature = signatures.at(-1);
  if (film.isSealed) {
    const text = `Signed by ${signature.name}, ${formatTime(signature.time)}. Nothing on this film changes unless you amend it.`;
    return createElement(
      "p.strip.done",
      createElement("b", "Read-only."),
      createElement("span", text),
      createButton("Amend…", () => showOpenDialog(film)),
    );
  }
  return (
    amendment &&
    createElement(
      "p.strip.warning",
      createElement("b", "Amendment open: ", createElement("bdi", amendment.reason)),
      createElement("span", `Version ${signature.version} stays the result until this is signed.`),
      createButton("Discard…", () => showDiscardDialog(film)),
    )
  );
}

export function createAmendmentStrip(film, signal) {
  const node = createElement("div", { id: "seal", role: "status" });
  subscribe(film, ["about"], signal, () => {
    const { status, amendment, signatures } = film.about;
    renderIfChanged(node, [status, amendment, signatures], () => createContent(film));
  });
  return node;
}
