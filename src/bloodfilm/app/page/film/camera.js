// A camera opened through the browser, and its frames as JPEGs.
import { ApiError } from "../server.js";

const MAX_WIDTH_PX = 1920;
const IDEAL_HEIGHT_PX = 1440;
const JPEG_QUALITY = 0.92;
const DEVICE_STORAGE_KEY = "bloodfilm camera";
const ERROR_MESSAGES = {
  NotAllowedError: "The browser was not allowed to use the camera. Allow it from the address bar, and start again.",
  NotFoundError: "The browser finds no camera. It needs one that works as a webcam.",
  NotReadableError: "Another program is using the camera. Close it there, and start again.",
  OverconstrainedError: "That camera is no longer connected.",
};

function requestStream(deviceId) {
  // Without `exact`, the id is only a preference, and Chromium keeps its default camera.
  const device = deviceId ? { deviceId: { exact: deviceId } } : { facingMode: "environment" };
  const video = { ...device, width: { ideal: MAX_WIDTH_PX }, height: { ideal: IDEAL_HEIGHT_PX }, resizeMode: "none" };
  return navigator.mediaDevices.getUserMedia({ video });
}

/** Falls back to the default camera if the last one used has been unplugged. */
function requestLastUsedStream() {
  return requestStream(localStorage.getItem(DEVICE_STORAGE_KEY)).catch((error) =>
    ["OverconstrainedError", "NotFoundError"].includes(error.name) ? requestStream(null) : Promise.reject(error),
  );
}

export class Camera {
  video = Object.assign(document.createElement("video"), {
    muted: true,
    playsInline: true,
    ariaLabel: "The camera's picture",
  });
  #canvas = document.createElement("canvas");
  /** @type {MediaStream | null} */
  #stream = null;

  get deviceId() {
    return this.#stream?.getVideoTracks()[0].getSettings().deviceId;
  }

  get isActive() {
    return Boolean(this.#stream?.active);
  }

  get frameSize() {
    const scale = Math.min(1, MAX_WIDTH_PX / this.video.videoWidth);
    return { width: Math.round(this.video.videoWidth * scale), height: Math.round(this.video.videoHeight * scale) };
  }

  async open(deviceId = undefined) {
    this.close();
    try {
      this.video.srcObject = this.#stream = await (deviceId ? requestStream(deviceId) : requestLastUsedStream());
      await this.video.play();
    } catch (error) {
      this.close();
      throw new ApiError(ERROR_MESSAGES[error.name] ?? `The camera could not be opened: ${error.message}`);
    }
    localStorage.setItem(DEVICE_STORAGE_KEY, this.deviceId);
  }

  close() {
    for (const track of this.#stream?.getTracks() ?? []) track.stop();
    this.video.srcObject = this.#stream = null;
  }

  /** Lists [id, name] of each camera. Browsers reveal the names only while one is open. */
  async listDevices() {
    const cameras = (await navigator.mediaDevices.enumerateDevices()).filter((device) => device.kind === "videoinput");
    return cameras.map((device, index) => [device.deviceId, device.label || `Camera ${index + 1}`]);
  }

  /** Avoids `toBlob`, which browsers defer until they are idle. */
  captureJpeg() {
    const { width, height } = this.frameSize;
    if (this.#canvas.width !== width || this.#canvas.height !== height) Object.assign(this.#canvas, { width, height });
    const context = this.#canvas.getContext("2d", { alpha: false, willReadFrequently: true });
    context.drawImage(this.video, 0, 0, width, height);
    const text = atob(this.#canvas.toDataURL("image/jpeg", JPEG_QUALITY).split(",")[1]);
    const bytes = new Uint8Array(text.length);
    for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
    return bytes;
  }
}
