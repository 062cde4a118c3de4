// Formatting of identifiers, numbers and dates for display.

const MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];

export const formatLabel = (name) => (name ? name[0].toUpperCase() + name.slice(1).replaceAll("_", " ") : "");
export const formatSentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}${/[.?]$/.test(text) ? "" : "."}`;
export const formatNumber = new Intl.NumberFormat("en").format;
export const formatCount = (count, noun, plural = `${noun}s`) =>
  `${formatNumber(count)} ${count === 1 ? noun : plural}`;
export const formatPercent = (probability) => `${Math.min(99, Math.round(probability * 100))}%`;
export const joinParts = (...parts) => parts.filter(Boolean).join(" · ");

/** Formats an ISO date or date-time. The month is spelt out, so that the result is unambiguous in every locale. */
export function formatTime(isoText) {
  if (!isoText) return "";
  const isDateOnly = isoText.length <= 10;
  const date = new Date(isDateOnly ? `${isoText}T12:00` : isoText);
  const dateText = `${date.getDate()} ${MONTHS[date.getMonth()]} ${date.getFullYear()}`;
  return isDateOnly ? dateText : `${dateText}, ${date.toTimeString().slice(0, 5)}`;
}

/** Returns the range of a line's share if undecided cells can move it by a point, and else null. */
function getShareRange({ undecided_range }) {
  return undecided_range && undecided_range[1] - undecided_range[0] >= 1 ? undecided_range : null;
}

/** Formats a line's absolute count as `DifferentialLine.absolute_text` does, with its unit. */
export function formatAbsoluteCount(line) {
  if (!line.count || line.absolute === null || !line.value) return "";
  const range = getShareRange(line)?.map((share) => (share * line.absolute) / line.value);
  const digits = range ? Number(range[1] < 1) + Number(range[1] < 10) : line.absolute < 100 ? 2 : 0;
  return `${[...new Set((range ?? [line.absolute]).map((value) => value.toFixed(digits)))].join("–")} × 10⁹/L`;
}

/** Formats a differential's line as `DifferentialLine.value_text` does: a share, a range, or nothing without a cell. */
export function formatShare(line) {
  if (!line) return "";
  const suffix = line.unit === "percent" ? "%" : " /100";
  const range = getShareRange(line);
  if (range) return `${Math.floor(range[0])}–${Math.ceil(range[1])}${suffix}`;
  return line.count && line.value !== null ? line.value.toFixed(1) + suffix : "";
}

/** Removes letter case and diacritics, for searching. */
export const normalizeText = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
