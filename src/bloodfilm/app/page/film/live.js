// The Live count tab: counts cells from the microscope's camera while the stage moves.
import {
  createButton,
  createElement,
  createField,
  createSelect,
  navigateTo,
  renderIfChanged,
  runAction,
  setChildren,
  sleep,
  subscribe,
} from "../dom.js";
import { ApiError, getColour, postJson, putFile } from "../server.js";
import { formatCount, formatLabel, formatNumber } from "../format.js";
import { Camera } from "./camera.js";
import { isPossibleBlast } from "./corrections.js";
import { createDifferentialPanel } from "./differential.js";

const FRAME_INTERVAL_MS = 80;
const TARGET_OPTIONS = [
  ["100", "100 cells"],
  ["200", "200 cells"],
  ["0", "No limit"],
];
const TARGET_STORAGE_KEY = "bloodfilm target";
const TONE_FREQUENCY_HZ = 880;
const TONE_DURATION_S = 0.5;

function playTone(audioContext) {
  const oscillator = new OscillatorNode(audioContext, { frequency: TONE_FREQUENCY_HZ });
  oscillator.connect(new GainNode(audioContext, { gain: 0.2 })).connect(audioContext.destination);
  oscillator.start();
  oscillator.stop(audioContext.currentTime + TONE_DURATION_S);
}

/** Outlines the cells of each analysed field at that field's offset in the current frame. A cell is drawn once. */
function createOutlines(film, overlays) {
  const drawnIds = new Set();
  function createOutline({ id, path }) {
    const cell = film.getItem(id);
    if (!cell || drawnIds.has(cell.duplicate_of || id)) return null;
    drawnIds.add(cell.duplicate_of || id);
    const countedCell = film.getItem(cell.duplicate_of) ?? cell;
    return createElement("path", {
      d: path,
      stroke: getColour(isPossibleBlast(countedCell) ? "blast" : countedCell.cell_type),
    });
  }
  return overlays.map(({ x, y, cells }) =>
    createElement("g", { transform: `translate(${x} ${y})` }, cells.map(createOutline)),
  );
}

export function createLiveTab(film, signal) {
  const camera = new Camera();
  const outlines = createElement("svg.outlines", { "aria-hidden": "true" });
  const notes = createElement("div", { id: "live-notes", role: "status" });
  const tally = createElement("p.tally", { id: "tally" });
  const progressBar = createElement("progress", { "aria-label": "Cells counted" });
  const deviceSelect = createSelect({ onchange: () => runAction(switchCamera) }, []);
  const deviceField = Object.assign(createField("Camera", deviceSelect), { hidden: true });
  const targetSelect = createSelect(
    { onchange: updateTarget },
    TARGET_OPTIONS,
    localStorage.getItem(TARGET_STORAGE_KEY) ?? "100",
  );
  const toggleButton = createButton("", () => (session ? stopCamera() : startCamera()), {
    kind: "primary",
    id: "camera",
  });
  const instructions = createElement(
    "div.empty",
    createElement("h2", `Put the film of ${film.patient} under the microscope`),
    createElement(
      "p",
      "Start the camera, then move the stage slowly. Each new field is counted as it passes, and each cell only once.",
    ),
  );
  let session = null; // { id, audioContext, initialCount, frameLoop }
  let isOpening = false;

  const getCellCount = () => film.about.report.differential.white_cells;

  function showNote(kind, ...content) {
    const texts = content.map((part) => part.textContent ?? part);
    renderIfChanged(notes, [kind, texts], () => kind && createElement(`p.strip.${kind}`, content));
  }

  function showFrameResult({ overlays, hints }) {
    const { width, height } = camera.frameSize;
    outlines.setAttribute("viewBox", `0 0 ${width} ${height}`);
    setChildren(outlines, createOutlines(film, overlays));
    if (hints.length) showNote("warning", createElement("b", `${formatLabel(hints[0].label)}.`), hints[0].advice);
    else showNote("");
  }

  async function sendFrames(sessionId) {
    while (session?.id === sessionId) {
      if (!camera.isActive) throw new ApiError("The camera has been unplugged.");
      film.checkEditable();
      const interval = sleep(FRAME_INTERVAL_MS);
      const result = await putFile("add_frame", { specimen: film.id, session: sessionId }, camera.captureJpeg());
      if (session?.id === sessionId) showFrameResult(result);
      await interval;
    }
  }

  async function handleFailure(error) {
    await stopCamera().catch(() => {});
    showNote("warning", `The count has stopped. ${error.message}`);
  }

  async function startCamera(deviceId = undefined) {
    film.checkEditable();
    isOpening = true;
    render();
    try {
      await camera.open(deviceId);
    } finally {
      isOpening = false;
      render();
    }
    if (signal.aborted) return camera.close();
    session = { id: crypto.randomUUID(), audioContext: new AudioContext(), initialCount: getCellCount() };
    session.frameLoop = sendFrames(session.id).catch((error) => void handleFailure(error));
    render();
    const devices = await camera.listDevices();
    setChildren(
      deviceSelect,
      devices.map(([id, name]) => new Option(name, id, false, id === camera.deviceId)),
    );
    deviceField.hidden = devices.length < 2;
  }

  async function stopCamera() {
    if (!session) return;
    const { id, audioContext, frameLoop } = session;
    session = null;
    camera.close();
    setChildren(outlines);
    showNote("");
    render();
    setTimeout(() => audioContext.close(), 2000 * TONE_DURATION_S);
    await frameLoop;
    await postJson("stop_camera", { specimen: film.id, session: id });
  }

  async function switchCamera() {
    await stopCamera();
    await startCamera(deviceSelect.value);
  }

  /** The camera stops at the target, so that the next slide on the stage cannot join this count. */
  function finishCount() {
    playTone(session.audioContext);
    runAction(stopCamera);
    const reviewButton = createButton("Review them", () => navigateTo(film.buildHash("white")));
    showNote(
      "done",
      createElement("b", `${targetSelect.value} cells are counted.`),
      "The camera has stopped.",
      reviewButton,
    );
  }

  function updateTarget() {
    localStorage.setItem(TARGET_STORAGE_KEY, targetSelect.value);
    if (session) session.initialCount = 0;
    render();
  }

  function render() {
    const targetCount = Number(targetSelect.value);
    const cellCount = getCellCount();
    const fieldCount = createElement("small", formatCount(film.about.images.length, "field"));
    setChildren(
      tally,
      createElement("b", formatNumber(cellCount)),
      targetCount ? ` of ${targetCount} cells` : " cells",
      fieldCount,
    );
    Object.assign(progressBar, { max: targetCount || 1, value: cellCount, hidden: !targetCount });
    toggleButton.textContent = session ? "Stop the camera" : "Start the camera";
    toggleButton.disabled = isOpening || (film.isSealed && !session);
    instructions.hidden = Boolean(session);
    if (session && session.initialCount < targetCount && cellCount >= targetCount) finishCount();
  }

  const actions = createElement("div.actions", deviceField, createField("Signal at", targetSelect), toggleButton);
  const toolbar = createElement("div.toolbar", tally, progressBar, actions);
  const stage = createElement("div.stage", camera.video, outlines, instructions, notes);
  signal.addEventListener("abort", () => runAction(stopCamera));
  subscribe(film, ["about"], signal, render);
  const node = createElement(
    "div.panes.first",
    createDifferentialPanel(film, signal),
    createElement("div.centre", toolbar, stage),
  );
  return { node, start: () => toggleButton.focus() };
}
