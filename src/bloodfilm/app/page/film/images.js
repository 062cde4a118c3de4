// The image of a white cell, a red cell or a platelet.
import { createElement } from "../dom.js";
import { buildUrl, getJson } from "../server.js";

const MAX_CACHED_OUTLINES = 4000;
const OUTLINE_BATCH_DELAY_MS = 50; // longer than a frame, so that the request does not delay a key's effect
const outlineCache = new Map(); // promises, by cell id
let pendingResolvers = new Map();

async function fetchOutlines() {
  const resolvers = pendingResolvers;
  pendingResolvers = new Map();
  const outlines = await getJson("get_outlines", { cell_ids: [...resolvers.keys()].join() }).catch(() => ({}));
  for (const [id, resolve] of resolvers) {
    if (outlines[id]) resolve(outlines[id]);
    else outlineCache.delete(id);
  }
}

/** Calls within `OUTLINE_BATCH_DELAY_MS` share one request. */
function loadOutline(cellId) {
  if (outlineCache.size > MAX_CACHED_OUTLINES) outlineCache.clear();
  if (!outlineCache.has(cellId)) {
    if (!pendingResolvers.size) setTimeout(fetchOutlines, OUTLINE_BATCH_DELAY_MS);
    outlineCache.set(cellId, new Promise((resolve) => pendingResolvers.set(cellId, resolve)));
  }
  return outlineCache.get(cellId);
}

/** All crops are shown at one physical scale, so that sizes can be compared. */
export function createCellImage(film, cell, onload = undefined) {
  const overlay = createElement("svg", { viewBox: "0 0 128 128", "aria-hidden": "true" });
  const src = buildUrl("get_crop", { cell_id: cell.id });
  const frame = createElement(
    "div.picture",
    createElement("img", { src, alt: "", draggable: "false", onload }),
    overlay,
  );
  loadOutline(cell.id).then(({ cell_path, nucleus_path, side_px }) => {
    overlay.append(createElement("path.cell", { d: cell_path }), createElement("path.nucleus", { d: nucleus_path }));
    const umPerPx = film.getImage(cell.image)?.um_per_px; // a very large cell's crop covers more than `window_um`
    if (umPerPx) frame.style.setProperty("--zoom", Math.max(1, (side_px * umPerPx) / film.about.window_um).toFixed(2));
  });
  return frame;
}

export function createObjectImage(film, object, onload = undefined) {
  const src = buildUrl("get_object_image", { specimen: film.id, object_id: object.id });
  return createElement("div.picture", createElement("img", { src, alt: "", draggable: "false", onload }));
}

export function createThumbnail(film, image) {
  const src = buildUrl("get_thumbnail", { specimen: film.id, image: image.id });
  return createElement("img", { src, alt: "", loading: "lazy" });
}
