// Where signed results go, and the messages that have not arrived.
import { showFormDialog } from "../dialogs.js";
import { createButton, createElement, createField, createSelect, createTable } from "../dom.js";
import { formatCount } from "../format.js";
import { createConnectionSection, createInput, createSettingsForm } from "./connections.js";

const FOLDER_HINT = "Its full path on the computer that runs bloodfilm.";
const KINDS = {
  "": { label: "Nowhere: send nothing" },
  mllp: { label: "HL7 over MLLP", address: "Host and port", hint: "Such as 192.168.1.20:2575" },
  fhir: { label: "A FHIR server", address: "Base URL", hint: "Such as https://lis.example.org/fhir" },
  "hl7-directory": { label: "A folder, as HL7 files", address: "Folder", hint: FOLDER_HINT },
  "fhir-directory": { label: "A folder, as FHIR files", address: "Folder", hint: FOLDER_HINT },
};

function createDestinationForm({ settings, has_authorization }, post) {
  const stored = settings.destination ?? { kind: "" };
  const options = Object.entries(KINDS).map(([name, { label }]) => [name, label]);
  const kind = createSelect({ name: "kind", onchange: showFields }, options, stored.kind);
  const address = createField("Address", createInput("address", stored.address), " ");
  const systemHint = "A URI, from the server's administrator.";
  const systems = createElement(
    "div.details",
    createField("System of patient IDs", createInput("patient_id_system", stored.patient_id_system), systemHint),
    createField("System of accessions", createInput("accession_system", stored.accession_system), systemHint),
  );
  const authorization = createField(
    "Authorization",
    createInput("authorization", "", { type: "password", autocomplete: "new-password" }),
    has_authorization
      ? "One is stored. Leave this empty to keep it for the same address."
      : "If the server needs one: Bearer, a space, and the token.",
  );

  function showFields() {
    address.hidden = !kind.value;
    address.querySelector("span").textContent = KINDS[kind.value].address;
    address.querySelector("small").textContent = KINDS[kind.value].hint;
    systems.hidden = !kind.value.startsWith("fhir");
    authorization.hidden = kind.value !== "fhir";
  }

  const save = (values) => post("set_destination", { destination: values.kind ? values : null }).then(() => "Saved.");
  const sendTest = async (destination) =>
    destination.kind
      ? post("send_test_message", { destination }).then(() => "The test message was accepted.")
      : "Choose a destination first.";
  showFields();
  return createSettingsForm(
    [createField("Send each signed result to", kind), address, systems, authorization],
    [
      ["Save", save],
      ["Send a test message", sendTest],
    ],
  );
}

function createMessageRow(message, post) {
  const label = message.is_retraction ? `Retraction of version ${message.version - 1}` : `Version ${message.version}`;
  const warning = `${label} of ${message.name} will never be sent, and the film's next message goes instead. Tell the lab's system by other means.`;
  const skip = () =>
    showFormDialog("Give up this message?", createElement("p", warning), "Give up", () =>
      post("skip_delivery", { delivery: message.id }),
    );
  return createElement(
    "tr",
    createElement("td", createElement("a", { href: `#/film/${message.specimen}` }, message.name)),
    createElement("td", label),
    createElement(
      "td",
      message.error ? `${formatCount(message.attempt_count, "attempt")}: ${message.error}` : "Waiting",
    ),
    createElement("td", createButton("Give up", skip)),
  );
}

function createQueueStatus({ settings, pending, pending_count, held_film_count }, post) {
  const heldFilms = formatCount(held_film_count, "film was", "films were");
  const warning = `${heldFilms} signed while no destination was set. Every signed version of them will be sent.`;
  const releaseHeld = () =>
    showFormDialog("Send the earlier films?", createElement("p", warning), "Send", () =>
      post("release_held_deliveries"),
    );
  const rows = pending.map((message) => createMessageRow(message, post));
  return [
    settings.destination &&
      held_film_count > 0 &&
      createElement(
        "p.notice",
        `${heldFilms} signed before delivery was set up.`,
        createButton("Send them", releaseHeld),
      ),
    pending_count > 0
      ? createElement(
          "section.card.stack",
          createElement("h2", `${formatCount(pending_count, "message is", "messages are")} not delivered`),
          createTable("table.plain", ["Film", "Message", "Why", ""], rows),
          createElement(
            "div.actions",
            createButton("Try again now", () => post("retry_deliveries")),
          ),
        )
      : settings.destination && createElement("p.soft", "No message is waiting."),
  ];
}

/** @param {AbortSignal} signal */
export const createDeliverySection = (signal) =>
  createConnectionSection(signal, createDestinationForm, createQueueStatus);
