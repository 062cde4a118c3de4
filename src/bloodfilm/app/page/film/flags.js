// The film's flags, in one row that can be expanded, so that the gallery keeps its height as flags come and go.
import { createFlagChip, describeMoreFlags } from "../bar.js";
import { createButton, createElement, renderIfChanged, setText, subscribe } from "../dom.js";
import { createCalibrationNote } from "./calibration.js";

export function createFlagStrip(film, signal) {
  const list = createElement("ul.flags", { id: "flags" });
  const toggleButton = createButton("", toggleExpanded, { kind: "more-flags", "aria-controls": "flags" });
  const note = createCalibrationNote(film, signal);
  const node = createElement("section.flag-strip", { "aria-label": "Flags", tabindex: 0 }, list, toggleButton, note);
  let isExpanded = false;
  let renderKey = "";

  function toggleExpanded() {
    isExpanded = !isExpanded;
    hideOverflowingFlags();
  }

  /** The flags are in descending order of urgency. Those at the blast level are never hidden. */
  function hideOverflowingFlags() {
    const { flags } = film.about.report;
    const chips = [...list.children];
    for (const chip of chips) chip.hidden = false;
    const isOverflowing = (chip) => chip.offsetTop > chips[0].offsetTop && !chip.matches(".blast");
    toggleButton.hidden = true;
    toggleButton.hidden = !chips.some(isOverflowing); // it takes width from the row
    const overflowingChips = chips.filter(isOverflowing);
    const overflowingFlags = flags.filter((_, index) => overflowingChips.includes(chips[index]));
    for (const chip of overflowingChips) chip.hidden = !isExpanded;
    setText(toggleButton, isExpanded ? "Show fewer" : describeMoreFlags(overflowingFlags));
    toggleButton.ariaExpanded = isExpanded;
    toggleButton.classList.toggle("alert", !isExpanded && overflowingFlags.some((flag) => flag.level !== "note"));
  }

  subscribe(film, ["about"], signal, () => {
    const { flags } = film.about.report;
    renderIfChanged(list, flags, () =>
      flags.length ? flags.map((flag) => createFlagChip(flag)) : createElement("li.flag.calm", "No flags"),
    );
    const previousKey = renderKey;
    renderKey = JSON.stringify([flags, note.textContent]);
    if (renderKey !== previousKey) requestAnimationFrame(hideOverflowingFlags);
  });
  addEventListener("resize", hideOverflowingFlags, { signal });
  return node;
}
