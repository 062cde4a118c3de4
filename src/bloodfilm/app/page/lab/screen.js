// The lab settings screen, which shows one section at a time.
import { createAppBar } from "../bar.js";
import { showFormError } from "../dialogs.js";
import { createElement, createField, runAction, setChildren, showToast } from "../dom.js";
import { createAnalyserSection } from "./analyser.js";
import { hasPermission, loadWorkspace, postJson, workspace } from "../server.js";
import { createAccountsSection, createSecondSignatureSection } from "./accounts.js";
import { createChecklistSection } from "./checklist.js";
import { createClassesSection } from "./classes.js";
import { createDeliverySection } from "./delivery.js";
import { createBackupSection, createErasureSection } from "./maintenance.js";
import { createModelSection } from "./model.js";
import { createRulesSection } from "./rules.js";
import { createValidationSection } from "./validation.js";

async function createProfileSection() {
  await loadWorkspace();
  const getStoredProfile = () => ({ name: workspace.lab_name, phrases: workspace.phrases });
  let base = getStoredProfile();
  const name = createElement("input", { name: "name", value: base.name, maxlength: workspace.limits.name_length });
  const phrases = createElement("textarea", { name: "phrases", rows: 12, dir: "auto" }, base.phrases.join("\n"));
  const errorOutput = createElement("p.problem", { role: "alert" });

  async function saveProfile() {
    await postJson("set_profile", { profile: { name: name.value, phrases: phrases.value.split("\n") }, base });
    await loadWorkspace();
    base = getStoredProfile();
    name.value = base.name;
    phrases.value = base.phrases.join("\n");
    showToast("Saved.");
  }

  function handleSubmit(event) {
    event.preventDefault();
    setChildren(errorOutput);
    saveProfile().catch((error) => showFormError(event.target, errorOutput, error));
  }

  return createElement(
    "form.card.stack",
    { onsubmit: handleSubmit },
    createField("The lab's name", name, "It heads every report."),
    createField("Standard phrases", phrases, "One on each line. A click adds one to a report's comment."),
    errorOutput,
    createElement("div.actions", createElement("button.primary", "Save")),
    createElement("small", `This workspace is the folder ${workspace.directory}.`),
  );
}

/** @type {Record<string, {heading: string, create: (signal: AbortSignal) => Promise<unknown>, permission?: string, needsAccount?: boolean}>} */
const SECTIONS = {
  report: { heading: "Name and phrases", create: createProfileSection },
  rules: { heading: "Flag rules", create: createRulesSection },
  checklist: { heading: "Checklist", create: createChecklistSection },
  classes: { heading: "Own classes", create: createClassesSection },
  model: { heading: "The lab's model", create: createModelSection },
  validation: { heading: "Validation", create: createValidationSection },
  delivery: { heading: "Delivery", create: createDeliverySection, permission: "administer" },
  analyser: { heading: "Analyser", create: createAnalyserSection, permission: "administer" },
  backup: { heading: "Backup", create: createBackupSection, permission: "administer" },
  erase: { heading: "Erase a patient", create: createErasureSection, permission: "administer" },
  accounts: { heading: "Accounts", create: createAccountsSection, permission: "administer", needsAccount: true },
  countersigning: {
    heading: "Second signature",
    create: createSecondSignatureSection,
    permission: "administer",
    needsAccount: true,
  },
};

/**
 * @param {string} sectionName A key of `SECTIONS`; any other value selects the first section.
 * @param {AbortSignal} signal
 */
export function createLabScreen(sectionName, signal) {
  const entries = Object.entries(SECTIONS).filter(
    ([, { permission = "review", needsAccount }]) => hasPermission(permission) && (workspace.account || !needsAccount),
  );
  const section = new Map(entries).get(sectionName) ?? SECTIONS.report;
  const note =
    !hasPermission("configure") &&
    createElement("p.notice", "Only a haematologist or an administrator can change these settings.");
  const links = entries.map(([name, entry]) =>
    createElement("a", { href: `#/lab/${name}`, "aria-current": entry === section && "page" }, entry.heading),
  );
  const body = createElement("div.stack");
  document.title = `${section.heading} · bloodfilm`;
  runAction(async () => setChildren(body, await section.create(signal)));
  const main = createElement(
    "main.page",
    createElement("div.column.narrow", createElement("h1", section.heading), note, body),
  );
  return { node: [createAppBar("Lab settings"), createElement("nav.tabs", { "aria-label": "Settings" }, links), main] };
}
