// The header of the screens that show no single patient, and the badges that they share with the film screen.
import { createElement, setChildren, sleep } from "./dom.js";
import { getJson, workspace } from "./server.js";
import { createAccountMenu } from "./session.js";
import { formatCount, formatLabel } from "./format.js";

const REFERRAL_POLL_INTERVAL_MS = 10_000;

/** Shows how many films wait for a haematologist, for as long as the badge is in the document. */
function createReferralBadge() {
  const badge = createElement("small.referral-count");
  async function pollCount() {
    do {
      await getJson("count_referrals").then(
        (count) => setChildren(badge, count > 0 && count),
        () => {},
      );
      await sleep(REFERRAL_POLL_INTERVAL_MS);
    } while (badge.isConnected);
  }
  pollCount();
  return badge;
}

/** @param {string} currentScreen The text of the link to mark as current. */
export function createAppBar(currentScreen) {
  const createLink = (text, href, badge = null) =>
    createElement("a", { href, "aria-current": text === currentScreen && "page" }, text, badge);
  const iconUrl = document.querySelector("link[rel=icon]").getAttribute("href");
  return createElement(
    "header.bar",
    createElement("span.brand", createElement("img", { src: iconUrl, alt: "" }), "bloodfilm"),
    createElement(
      "nav",
      { "aria-label": "Screens" },
      createLink("Worklist", "#/"),
      workspace.account && createLink("Referred", "#/referred", createReferralBadge()),
      createLink("Lab settings", "#/lab"),
    ),
    createElement("span.lab-name", workspace.lab_name),
    workspace.account && createAccountMenu(),
  );
}

/** @param {string} status */
export const createStatusPill = (status) => createElement("span.pill", { class: status }, formatLabel(status));

/** @param {{level: string, text: string}} flag */
export const createFlagChip = (flag) => createElement("li.flag", { class: flag.level }, flag.text);

/** Labels the control that reveals `flags`. */
export function describeMoreFlags(flags) {
  const alertCount = flags.filter((flag) => flag.level !== "note").length;
  return `+${flags.length} more${alertCount ? ` (${formatCount(alertCount, "alert")})` : ""}`;
}
