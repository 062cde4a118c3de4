// The Fields tab: a strip of the specimen's images, a viewer for one of them, and tools to add and drop cells.
import {
  createButton,
  createElement,
  navigateTo,
  renderIfChanged,
  runAction,
  setChildren,
  showToast,
  subscribe,
} from "../dom.js";
import { showAddFilesDialog } from "../intake.js";
import { buildUrl, getColour, getJson } from "../server.js";
import { formatCount, formatLabel, joinParts } from "../format.js";
import { markWhiteCellInfected } from "./assessment.js";
import { getCellLabel, isPossibleBlast, retypeCells } from "./corrections.js";
import { createThumbnail } from "./images.js";
import { Viewer } from "./viewer.js";

const CELL_VIEW_WIDTH_UM = 160;
const MAX_PICKING_WIDTH_UM = 900; // in a wider view, a click cannot identify one cell
const MAX_MARKERS = 1500;
const PAN_STEP_PX = 24;
const ZOOM_STEP = 1.6;
const MISSING_ORIGINAL_MESSAGE =
  "The original photo is not at hand: it has been moved or changed. This is the small overview that was stored with the analysis.";
const TOOL_INSTRUCTIONS = {
  add: "Click the missed cell, or bring it under the cross with the arrows and press Enter.",
  drop: "Click the cell to drop, or bring it under the cross with the arrows and press Enter.",
  infect: "Click each infected cell, or bring it under the cross and press Enter. Esc ends this.",
};
const SHORTCUTS = [
  ["Arrows", "Pan; with Shift, faster"],
  ["+, −, 0", "Zoom in, out, and to the whole image"],
  ["Page Up, Page Down", "Previous and next image"],
  ["A, then Enter", "Add the missed cell under the cross"],
  ["X, then Enter", "Drop the cell under the cross"],
  ["Y, then Enter", "Mark the cell under the cross as infected"],
  ["F, Esc", "Back to the gallery"],
];

const getCentre = (box) => ({ x: box.x + box.width / 2, y: box.y + box.height / 2 });
const containsPoint = (box, { x, y }) => x >= box.x && x <= box.x + box.width && y >= box.y && y <= box.y + box.height;
const intersectsView = (box, view) =>
  box.x < view.right && box.x + box.width > view.left && box.y < view.bottom && box.y + box.height > view.top;

function createMarker(film, item, isFocused) {
  const { x, y, width, height } = item;
  const stroke = getColour(isPossibleBlast(item) || item.parasite === "confirmed" ? "blast" : item.cell_type);
  const classes = [isFocused && "focus", item.duplicate_of && "duplicate", item.cell_type === "dropped" && "dropped"];
  const tooltip = item.cell_type
    ? joinParts(getCellLabel(film, item), item.duplicate_of && "counted in another image")
    : item.parasite === "confirmed"
      ? "Infected"
      : film.getLabel(item.finding);
  const attributes = { x, y, width, height, rx: width / 6, stroke, class: classes.filter(Boolean).join(" ") };
  return createElement("rect", attributes, createElement("title", tooltip));
}

export function createFieldsTab(film, signal, initialId) {
  const focusedItem = film.getItem(initialId);
  const savedView = film.fieldView;
  const strip = createElement("div.field-strip", { role: "group", "aria-label": "Images" });
  const caption = createElement("p.caption");
  const notes = createElement("div", { id: "field-notes", role: "status" });
  const addFilesButton = createButton("Add photos or videos", () => showAddFilesDialog(film));
  const emptyState = createElement("div.empty", createElement("p", "This specimen has no images yet."), addFilesButton);
  const listImages = () => film.about.images.filter((image) => image.kind);
  const viewer = new Viewer(film.id, { onClick: (point) => runAction(() => applyTool(point)), onViewChange }, signal);
  const toolButtons = {
    add: createButton("Add a missed cell", () => toggleTool("add"), { shortcut: "A", "aria-pressed": "false" }),
    drop: createButton("Drop a cell", () => toggleTool("drop"), { shortcut: "X", "aria-pressed": "false" }),
    infect: createButton("Mark an infected cell", () => toggleTool("infect"), {
      shortcut: "Y",
      "aria-pressed": "false",
    }),
  };
  let cells = [];
  let activeTool = null; // a key of `toolButtons`
  let isOriginalMissing = false;

  function onViewChange() {
    film.fieldView = { imageId: viewer.image.id, centre: viewer.centre, zoom: viewer.zoom };
    drawMarkers();
  }

  function drawMarkers() {
    const { view } = viewer;
    const isObjectFocused = focusedItem && !focusedItem.cell_type && focusedItem.image === viewer.image.id;
    const infectedCells = film.objects
      .map((object) => film.applyPatch(object))
      .filter(({ image, parasite, id }) => image === viewer.image.id && parasite === "confirmed" && id !== initialId);
    const items = [...(isObjectFocused ? [focusedItem] : []), ...infectedCells, ...cells].filter((item) =>
      intersectsView(item, view),
    );
    setChildren(
      viewer.markers,
      items.slice(0, MAX_MARKERS).map((item) => createMarker(film, item, item.id === initialId)),
    );
  }

  function drawNotes() {
    const { name, um_per_px, hints, note } = viewer.image;
    const cellCount = cells.filter((cell) => film.isNucleated(cell)).length;
    const scale = um_per_px && `${um_per_px.toPrecision(2)} µm per pixel`;
    caption.textContent = joinParts(name, formatCount(cellCount, "nucleated cell"), scale, note);
    setChildren(
      notes,
      isOriginalMissing && createElement("p.strip.warning", MISSING_ORIGINAL_MESSAGE),
      hints.map((hint) =>
        createElement("p.strip.warning", createElement("b", `${formatLabel(hint.label)}.`), hint.advice),
      ),
      activeTool && createElement("p.strip", TOOL_INSTRUCTIONS[activeTool]),
    );
  }

  function updateCells() {
    // An edit's patch is on the counted cell, and its duplicates take their type from it.
    const getType = (cell) => (film.getItem(cell.duplicate_of) ?? cell).cell_type;
    cells = film.cells
      .filter((cell) => cell.image === viewer.image.id)
      .map((cell) => film.applyPatch(cell))
      .map((cell) => ({ ...cell, cell_type: getType(cell) }));
    drawMarkers();
    drawNotes();
  }

  function highlightThumbnail() {
    for (const button of strip.children) button.ariaPressed = Number(button.dataset.key) === viewer.image?.id;
  }

  const zoomToPoint = (point) =>
    viewer.setView(point, (viewer.node.clientWidth * viewer.image.um_per_px) / CELL_VIEW_WIDTH_UM);

  async function openImage(image, setInitialView = () => {}) {
    isOriginalMissing = false;
    viewer.open(image);
    updateCells();
    highlightThumbnail();
    strip.querySelector("[aria-pressed=true]")?.scrollIntoView({ inline: "nearest", block: "nearest" });
    setInitialView();
    const isAvailable = await getJson("has_original", { specimen: film.id, image: image.id });
    if (viewer.image.id !== image.id) return;
    viewer.hasOriginal = isAvailable;
    isOriginalMissing = !isAvailable;
    viewer.loadDetail();
    drawNotes();
  }

  /** Opens the focused item's image, or else the one that the tab last showed, or else the first. */
  function openInitialImage() {
    const focusedImage = focusedItem && film.getImage(focusedItem.image);
    if (focusedImage)
      return openImage(focusedImage, () => focusedImage.um_per_px && zoomToPoint(getCentre(focusedItem)));
    const savedImage = savedView && film.getImage(savedView.imageId);
    return savedImage
      ? openImage(savedImage, () => viewer.setView(savedView.centre, savedView.zoom))
      : openImage(listImages()[0]);
  }

  function setTool(tool) {
    activeTool = tool;
    for (const [name, button] of Object.entries(toolButtons)) button.ariaPressed = name === tool;
    stage.classList.toggle("aiming", Boolean(tool));
    drawNotes();
    viewer.node.focus();
  }

  function toggleTool(tool) {
    film.checkEditable();
    setTool(activeTool === tool ? null : tool);
    return tool === "infect" && film.loadObjects();
  }

  /** Of the boxes that contain `point`, finds the cell whose centre is nearest. A duplicate gives its counted cell. */
  function findCellAt(point) {
    const measureDistance = (cell) => Math.hypot(getCentre(cell).x - point.x, getCentre(cell).y - point.y);
    const [cell] = cells
      .filter((other) => containsPoint(other, point))
      .sort((a, b) => measureDistance(a) - measureDistance(b));
    return cell && film.getItem(cell.duplicate_of || cell.id);
  }

  function dropCell(cell) {
    if (!cell || cell.cell_type === "dropped") return showToast("There is no counted cell at that point.");
    setTool(null);
    retypeCells(film, [cell], "dropped");
    showToast(`Dropped: ${getCellLabel(film, cell).toLowerCase()}.`);
  }

  /** A white cell that contains `point` is taken for the parasite only near its centre, since boxes overlap. */
  async function markInfected(point, cell) {
    const isCentral =
      cell &&
      cells.some(
        (other) =>
          (other.duplicate_of || other.id) === cell.id &&
          Math.hypot(getCentre(other).x - point.x, getCentre(other).y - point.y) < other.width / 3,
      );
    if (isCentral) return markWhiteCellInfected(film, cell);
    await film.editNow("mark_point_infected", { image: viewer.image.id, ...point });
    showToast(`Infected cells confirmed: ${film.about.report.red.parasites.confirmed}.`);
  }

  async function applyTool(point) {
    const { id, um_per_px } = viewer.image;
    if (um_per_px && viewer.view.width * um_per_px > MAX_PICKING_WIDTH_UM) return zoomToPoint(point);
    const cell = findCellAt(point);
    if (activeTool === "drop") return dropCell(cell);
    if (activeTool === "infect") return markInfected(point, cell);
    if (!activeTool) return cell && navigateTo(film.buildHash("white", cell.id));
    setTool(null);
    const cellId = await film.editNow("add_cell", { image: id, ...point });
    if (!signal.aborted) navigateTo(film.buildHash("white", cellId));
  }

  function moveByImages(offset) {
    const images = listImages();
    return openImage(images.at((images.findIndex((image) => image.id === viewer.image.id) + offset) % images.length));
  }

  function returnToGallery() {
    const tab = Object.keys(film.cursorIds).find((name) => film.cursorIds[name] === initialId);
    navigateTo(film.buildHash(tab ?? "white"));
  }

  const zoomIn = () => viewer.zoomBy(ZOOM_STEP);
  const zoomOut = () => viewer.zoomBy(1 / ZOOM_STEP);

  function getKeyAction({ key, shiftKey, ctrlKey, metaKey }) {
    if (!viewer.image || ctrlKey || metaKey) return undefined;
    const step = PAN_STEP_PX * (shiftKey ? 8 : 1);
    return {
      arrowleft: () => viewer.pan(-step, 0),
      arrowright: () => viewer.pan(step, 0),
      arrowup: () => viewer.pan(0, -step),
      arrowdown: () => viewer.pan(0, step),
      "+": zoomIn,
      "=": zoomIn,
      "-": zoomOut,
      0: () => viewer.fit(),
      pageup: () => moveByImages(-1),
      pagedown: () => moveByImages(1),
      a: () => toggleTool("add"),
      x: () => toggleTool("drop"),
      y: () => toggleTool("infect"),
      enter: () => applyTool(viewer.centre),
      f: returnToGallery,
      escape: () => (activeTool ? setTool(null) : returnToGallery()),
    }[key.toLowerCase()];
  }

  function createImageButton(image) {
    const badge = image.hints.length > 0 && createElement("span.badge", formatLabel(image.hints[0].label));
    function open() {
      viewer.node.focus();
      return openImage(image);
    }
    const content = [createThumbnail(film, image), badge, createElement("span", image.name)];
    return createButton(content, open, { kind: "thumb", "data-key": image.id });
  }

  function render() {
    const images = listImages();
    emptyState.hidden = images.length > 0;
    for (const part of [toolbar, stage, strip]) part.hidden = !images.length;
    for (const button of Object.values(toolButtons)) button.disabled = film.isSealed;
    renderIfChanged(strip, [buildUrl("get_thumbnail"), images.map((image) => image.id)], () =>
      images.map(createImageButton),
    );
    highlightThumbnail();
    if (images.some((image) => image.id === viewer.image?.id)) updateCells();
    else if (images.length) runAction(openInitialImage);
  }

  function start() {
    subscribe(film, ["items", "about"], signal, render);
    if (film.about.report.red?.parasites.confirmed) runAction(() => film.loadObjects());
    viewer.node.focus();
  }

  const actions = createElement(
    "div.actions",
    createButton("−", zoomOut, { "aria-label": "Zoom out", repeatable: true }),
    createButton("+", zoomIn, { "aria-label": "Zoom in", repeatable: true }),
    createButton("Whole image", () => viewer.fit()),
    Object.values(toolButtons),
  );
  const toolbar = createElement("div.toolbar", caption, actions);
  const stage = createElement("div.stage", viewer.node, notes);
  const node = createElement("div.fields", strip, createElement("div.centre", toolbar, stage, emptyState));
  return { node, start, getKeyAction, shortcuts: SHORTCUTS };
}
