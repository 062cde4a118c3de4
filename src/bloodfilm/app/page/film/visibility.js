// Detects which images the browser has painted where the user can see them.

const RECHECK_INTERVAL_MS = 250; // a dialog can close, or an ancestor scroll, without any event on the images
const SAMPLE_HEIGHTS = [0.2, 0.8]; // fractions of the image's height; a cell lies between them

/** Whether `image` is loaded, and its middle is inside the viewport and neither clipped nor covered. */
function isDisplayed(image) {
  if (!image.complete || !image.naturalWidth) return false;
  const frame = image.parentElement;
  const { left, top, width, height } = frame.getBoundingClientRect();
  const toast = document.querySelector("#toast p")?.getBoundingClientRect(); // hit testing ignores the toast
  const x = left + width / 2;
  if (toast && x > toast.left && x < toast.right && toast.top < top + height && toast.bottom > top) return false;
  return SAMPLE_HEIGHTS.every((fraction) =>
    frame.parentElement.contains(document.elementFromPoint(x, top + fraction * height)),
  );
}

/**
 * Calls `onPainted(id)` for each candidate that is displayed in two consecutive animation frames, since the browser
 * paints between them.
 * @param {() => [string, HTMLImageElement][]} listCandidates The id and image of each item that is not yet seen.
 * @param {(id: string) => void} onPainted
 * @param {AbortSignal} signal
 * @returns {() => void} Schedules a check.
 */
export function observePainting(listCandidates, onPainted, signal) {
  let displayedIds = new Set();
  let isScheduled = false;

  function check() {
    isScheduled = false;
    const previousIds = displayedIds;
    displayedIds = new Set();
    if (signal.aborted || document.hidden) return;
    for (const [id] of listCandidates().filter(([, image]) => isDisplayed(image))) {
      if (previousIds.has(id)) onPainted(id);
      else displayedIds.add(id);
    }
    if (displayedIds.size) scheduleCheck();
  }

  function scheduleCheck() {
    if (!isScheduled) requestAnimationFrame(check);
    isScheduled = true;
  }

  const timer = setInterval(() => listCandidates().length && scheduleCheck(), RECHECK_INTERVAL_MS);
  signal.addEventListener("abort", () => clearInterval(timer));
  return scheduleCheck;
}
