// The capture page, which a film's QR code opens on a phone. The link's token is the URL's fragment.
import { showFormDialog } from "../dialogs.js";
import { createButton, createElement, renderIfChanged, runAction, setChildren } from "../dom.js";
import { showToast, sleep, startPolling } from "../dom.js";
import { Camera } from "../film/camera.js";
import { formatCount, formatLabel, formatNumber, formatSentence, joinParts } from "../format.js";
import { getJson, postJson, putFile, requestHeaders, saveResponse } from "../server.js";
import { deletePhoto, enqueuePhoto, loadQueue, queuedPhotos } from "./photo_queue.js";

const POLL_INTERVAL_MS = 1000;
const FRAME_INTERVAL_MS = 120;
const UPLOAD_TIMEOUT_MS = 120_000;
const LIVE_TARGET_STEP = 100; // the camera stops at each multiple, so that the next slide cannot join this count

const camera = new Camera();
const header = createElement("header");
const tally = createElement("p", { id: "tally" });
const notices = createElement("div.stack.close", { id: "notices", role: "status" });
const fileInput = createElement("input", { type: "file", accept: "image/*", capture: "environment", hidden: true });
const photoButton = createButton("Take a photo", () => fileInput.click(), { kind: "primary" });
const liveButton = createButton("", () => (liveSession ? (liveSession.isStopping = true) : countLive()));
let status = null; // the latest response of `get_capture_status`
let endReason = "";
let isOffline = false;
let isUploading = false;
let reportedPhotoCount = null; // the hints of later photos are shown together, as after a lost connection
let liveSession = null; // { id, hints, isStopping }

const listPendingPhotos = () =>
  [...queuedPhotos.values()].filter((photo) => photo.queueKey === status?.queue_key && !photo.error);
const createNotice = (kind, heading, ...content) =>
  createElement("p.notice", { class: kind }, createElement("b", heading), content);

function createUnsentNotice(photos, text) {
  async function savePhotos() {
    for (const { content, name } of photos) await saveResponse(new Response(content), name);
  }
  const confirmDeletion = () =>
    showFormDialog(`Delete ${formatCount(photos.length, "photo")}`, "This cannot be undone.", "Delete", () =>
      Promise.all(photos.map(deletePhoto)).then(render),
    );
  const heading = `${formatCount(photos.length, "photo")} not sent, and kept on this phone.`;
  const buttons = [createButton("Save", savePhotos), createButton("Delete…", confirmDeletion)];
  return createNotice("warning", heading, createElement("span", text), buttons);
}

function createPhotoNotice() {
  if (liveSession) {
    const [hint] = liveSession.hints;
    return hint
      ? createNotice("warning", `${formatLabel(hint.label)}.`, hint.advice)
      : createNotice("", "Move the stage slowly.");
  }
  if (status.is_analysing) return createNotice("", "Counting…");
  const photos = status.photos.toSorted((a, b) => (a.name < b.name ? -1 : 1));
  if (!photos.length) return createNotice("", `Check that the slide is this patient's.`);
  const warnings = photos.flatMap(({ error, hints }, index) => {
    const isLast = index === photos.length - 1;
    if (!isLast && index < reportedPhotoCount) return [];
    const subject = isLast ? "Last photo" : `Photo ${index + 1}`;
    if (error) return createNotice("warning", `${subject}: take it again.`, formatSentence(error));
    return hints.map(({ label, advice }) => createNotice("warning", `${subject}: ${label}.`, advice));
  });
  return warnings.length ? warnings : createNotice("done", "The last photo is counted.", "Move to the next field.");
}

function createNotices() {
  const pendingPhotos = endReason ? [] : listPendingPhotos();
  const unsentPhotos = [...queuedPhotos.values()].filter((photo) => !pendingPhotos.includes(photo));
  const otherPhotos = unsentPhotos.filter((photo) => !photo.error);
  const isSettled = status && !endReason && !isOffline && !pendingPhotos.length;
  const pendingText = formatCount(pendingPhotos.length, "photo");
  return [
    endReason && createNotice("warning", formatSentence(endReason), "Show the film's QR code again, and scan it."),
    isOffline && createNotice("warning", "No connection.", status && "Go on taking photos; they are sent later."),
    pendingPhotos.length > 0 && createNotice("", isOffline ? `${pendingText} waiting.` : `Sending ${pendingText}…`),
    !status && !endReason && !isOffline && createNotice("", "Connecting…"),
    isSettled && (status.error ? createNotice("warning", status.error) : createPhotoNotice()),
    otherPhotos.length > 0 && createUnsentNotice(otherPhotos, "Scan the code of the film they were taken for."),
    unsentPhotos.filter((photo) => photo.error).map((photo) => createUnsentNotice([photo], photo.error)),
  ];
}

function render() {
  const isActive = Boolean(status) && !endReason;
  const { patient_name, patient_id, specimen_name, white_cell_count, photos, remaining_s } = status ?? {};
  setChildren(
    header,
    createElement("h1", { dir: "auto" }, isActive ? patient_name || patient_id || specimen_name : "bloodfilm"),
    isActive && createElement("p", joinParts(patient_id, specimen_name, !patient_name && "no patient is named")),
  );
  const note = isActive && `${formatCount(photos.length, "photo")} · link ends in ${Math.ceil(remaining_s / 60)} min`;
  setChildren(
    tally,
    isActive && [createElement("b", formatNumber(white_cell_count)), " white cells", createElement("small", note)],
  );
  const queueState = [...queuedPhotos.values()].map(({ name, error }) => [name, error]);
  const dependencies = [{ ...status, remaining_s: 0 }, endReason, isOffline, liveSession?.hints, queueState];
  renderIfChanged(notices, dependencies, createNotices);
  photoButton.disabled = !isActive || Boolean(liveSession);
  liveButton.disabled = !liveSession && (!isActive || isOffline);
  liveButton.textContent = liveSession ? "Stop the camera" : "Count live";
  camera.video.hidden = !liveSession;
}

/** Sends this film's photos in order. One that fails in transit stays queued for the next poll. */
async function uploadPhotos() {
  if (isUploading) return;
  isUploading = true;
  for (let photo; !endReason && (photo = listPendingPhotos()[0]);) {
    const signal = AbortSignal.timeout(UPLOAD_TIMEOUT_MS);
    try {
      await putFile("upload_capture", { name: photo.name }, photo.content, signal);
      await deletePhoto(photo);
      status = { ...status, is_analysing: true, error: "" };
    } catch (error) {
      // Only a refusal of the photo itself is final. A truncated request gets 400.
      if (![409, 413].includes(error.status)) break;
      photo.error = error.message;
    }
  }
  isUploading = false;
  render();
}

async function refresh() {
  if (endReason) return;
  try {
    status = await getJson("get_capture_status");
    reportedPhotoCount ??= status.photos.length;
    isOffline = false;
    uploadPhotos();
  } catch (error) {
    if (error.status === 401) endReason = error.message;
    isOffline = !endReason;
  }
  render();
}

async function countLive() {
  const session = (liveSession = { id: crypto.randomUUID(), hints: [], isStopping: false });
  const targetCount = (Math.floor(status.white_cell_count / LIVE_TARGET_STEP) + 1) * LIVE_TARGET_STEP;
  render();
  try {
    await camera.open();
    while (!session.isStopping && camera.isActive && status.white_cell_count < targetCount) {
      const interval = sleep(FRAME_INTERVAL_MS);
      session.hints = await putFile("add_capture_frame", { session: session.id }, camera.captureJpeg());
      await interval;
    }
    if (status.white_cell_count >= targetCount) showToast(`${targetCount} cells are counted. The camera has stopped.`);
  } catch (error) {
    showToast(`The live count has stopped. ${error.retryable ? "There is no connection." : error.message}`);
  }
  camera.close();
  liveSession = null;
  render();
  await postJson("stop_capture_camera", { session: session.id }).catch(() => {});
}

async function handlePhoto() {
  const files = [...fileInput.files];
  await initialization; // a browser may discard the page while its camera app is open
  if (status && !status.is_analysing && !isOffline && !listPendingPhotos().length)
    reportedPhotoCount = status.photos.length;
  for (const file of files) {
    if (!(await enqueuePhoto(file, status?.queue_key ?? "")))
      showToast("The phone is full. Keep this page open until all is sent.");
  }
  fileInput.value = "";
  render();
  await uploadPhotos();
}

requestHeaders["bloodfilm-link"] = encodeURIComponent(location.hash.slice(1)) || "none";
addEventListener("hashchange", () => location.reload()); // another film's code was opened in this tab
fileInput.addEventListener("change", () => runAction(handlePhoto));
setChildren(
  document.getElementById("screen"),
  header,
  createElement("main.stack", camera.video, tally, notices),
  createElement("footer.stack.close", fileInput, photoButton, liveButton),
);
render();
const initialization = loadQueue().then(refresh);
await initialization;
startPolling(refresh, () => POLL_INTERVAL_MS, new AbortController().signal);
