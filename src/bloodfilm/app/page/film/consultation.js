// Under `bloodfilm serve`: a film's referral, first signature and telephone calls, and its QR code for a phone.
import { showDialog, showFormDialog } from "../dialogs.js";
import { createButton, createElement, createField, renderIfChanged, subscribe } from "../dom.js";
import { formatTime } from "../format.js";
import { hasPermission, postJson } from "../server.js";

const createTextField = (label, name) =>
  createField(label, createElement("textarea", { name, rows: 4, required: true, dir: "auto" }));

const postAndSync = (film, route, body) => postJson(route, { ...body, specimen: film.id }).then(() => film.sync());

function showReferralDialog(film) {
  const submit = (values) => film.flush().then(() => postAndSync(film, "refer_specimen", values));
  return showFormDialog(`Refer ${film.patient}`, createTextField("Your question", "question"), "Refer", submit);
}

function showAnswerDialog(film, referral) {
  const content = [
    createElement("p", { dir: "auto" }, `${referral.author} asks: ${referral.detail}`),
    createTextField("Your answer", "answer"),
    createElement("small", "The answer goes into the film's history, not into its report."),
  ];
  const submit = ({ answer }) => postAndSync(film, "answer_referral", { referral_id: referral.id, answer });
  return showFormDialog(`Answer about ${film.patient}`, content, "Answer", submit);
}

function showCallDialog(film) {
  const localTime = new Date(Date.now() - new Date().getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
  const timeInput = createElement("input", { type: "datetime-local", name: "time", required: true, value: localTime });
  const content = [
    createField("Who was told", createElement("input", { name: "recipient", required: true }), "Their name and ward."),
    createTextField("What they were told", "message"),
    createField("When", timeInput),
  ];
  const submit = ({ time, ...values }) => postAndSync(film, "record_call", { ...values, called_at: new Date(time) });
  return showFormDialog(`Telephone call about ${film.patient}`, content, "Record the call", submit);
}

export async function showPhoneDialog(film) {
  film.checkEditable();
  const hash = location.hash;
  const link = await postJson("create_phone_link", { specimen: film.id });
  if (hash !== location.hash) return; // the code must not appear over another patient
  const note =
    `For ${link.lifetime_s / 60} minutes, the phone can add photos to this film only. ` +
    "The link ends sooner if the film is signed, or if you show another code or sign out.";
  showDialog(
    "dialog",
    `Photograph the film of ${film.patient}`,
    createElement(
      "div.stack.qr-code",
      createElement("p", "Point the phone's camera at this code, and open the link."),
      createElement("img", { src: link.qr_code_url, alt: "QR code" }),
      createElement("small", note),
    ),
  );
}

export const listConsultationMenuEntries = (film) => [
  ["Photograph with a phone…", () => showPhoneDialog(film)],
  ["Refer to a haematologist…", () => showReferralDialog(film)],
  ["Record a telephone call…", () => showCallDialog(film)],
];

const createStrip = (kind, heading, text, ...buttons) =>
  createElement("p.strip", { class: kind }, createElement("b", heading), createElement("bdi", text), buttons);

function createReferralStrip(film, [referral, answer]) {
  if (answer) return createStrip("done", `${answer.author} answered “${referral.detail}”`, answer.detail);
  return createStrip(
    "warning",
    `Referred by ${referral.author}, ${formatTime(referral.time)}:`,
    referral.detail,
    hasPermission("consult") && createButton("Answer…", () => showAnswerDialog(film, referral)),
    createButton("Withdraw", () => postAndSync(film, "withdraw_referral", { referral_id: referral.id })),
  );
}

function createContent(film) {
  const { referral_events, first_signature, calls } = film.about.consultation;
  const call = calls.at(-1);
  return [
    referral_events.length > 0 && createReferralStrip(film, referral_events),
    first_signature &&
      createStrip(
        "warning",
        "Waiting for a second signature.",
        `${first_signature.author} signed first, ${formatTime(first_signature.time)}. After any change, both must sign again.`,
      ),
    call && createStrip("", `Telephoned by ${call.author}, ${formatTime(call.reference)}:`, call.detail),
  ];
}

export function createConsultationStrip(film, signal) {
  const node = createElement("div", { id: "consultation", role: "status" });
  subscribe(film, ["about"], signal, () => renderIfChanged(node, film.about.consultation, () => createContent(film)));
  return node;
}
