// A pannable, zoomable image. The stored overview shows at once; the visible region then loads from the original.
import { createElement } from "../dom.js";
import { buildUrl } from "../server.js";

const DRAG_THRESHOLD_PX = 5;
const DETAIL_DELAY_MS = 90;
const MAX_ZOOM = 8; // screen pixels per image pixel
const clamp = (value, min, max) => Math.max(min, Math.min(max, value));

export class Viewer {
  image = null;
  hasOriginal = false;
  centre = { x: 0, y: 0 };
  zoom = 1;
  markers = createElement("g");
  #specimenId;
  #layers = createElement("g");
  #onViewChange;
  #detailTimer;
  #hasDragged = false;

  /** `onClick` receives a point in image pixels. It is not called after a drag or for a double click's second click. */
  constructor(specimenId, { onClick, onViewChange }, signal) {
    this.#specimenId = specimenId;
    this.#onViewChange = onViewChange;
    const attributes = { tabindex: 0, role: "application", "aria-label": "Field: arrows pan, plus and minus zoom" };
    this.node = createElement("svg.viewer", attributes, this.#layers, this.markers);
    this.node.addEventListener(
      "pointerdown",
      (event) => event.isPrimary && event.button === 0 && this.#startDrag(event),
    );
    this.node.addEventListener("click", (event) => {
      if (this.image && !this.#hasDragged && event.detail <= 1) onClick(this.#toImagePoint(event));
    });
    this.node.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
    const resizeObserver = new ResizeObserver(() => this.image && this.setView(this.centre, this.zoom));
    resizeObserver.observe(this.node);
    signal.addEventListener("abort", () => {
      resizeObserver.disconnect();
      clearTimeout(this.#detailTimer);
    });
  }

  get #size() {
    const { width, height } = this.node.getBoundingClientRect();
    return { width: Math.max(1, width), height: Math.max(1, height) };
  }

  get #minZoom() {
    return Math.min(this.#size.width / this.image.width, this.#size.height / this.image.height);
  }

  /** The visible rectangle, in image pixels. */
  get view() {
    const width = this.#size.width / this.zoom;
    const height = this.#size.height / this.zoom;
    return new DOMRect(this.centre.x - width / 2, this.centre.y - height / 2, width, height);
  }

  #createLayer(route, query, { x, y, width, height }) {
    const href = buildUrl(route, { specimen: this.#specimenId, image: this.image.id, ...query });
    return createElement("image", { href, x, y, width, height, preserveAspectRatio: "none" });
  }

  open(image) {
    this.image = image;
    this.hasOriginal = false;
    this.#layers.replaceChildren(this.#createLayer("get_overview", {}, new DOMRect(0, 0, image.width, image.height)));
    this.fit();
  }

  fit() {
    this.setView(this.centre, 0);
  }

  /** A `zoom` of 0 centres the whole image. Otherwise any point can be centred, which keyboard aiming needs. */
  setView({ x, y }, zoom) {
    this.zoom = clamp(zoom, this.#minZoom, Math.max(MAX_ZOOM, this.#minZoom));
    const { width, height } = this.image;
    this.centre = zoom ? { x: clamp(x, 0, width - 1), y: clamp(y, 0, height - 1) } : { x: width / 2, y: height / 2 };
    const { view } = this;
    this.node.setAttribute("viewBox", `${view.x} ${view.y} ${view.width} ${view.height}`);
    clearTimeout(this.#detailTimer);
    this.#detailTimer = setTimeout(() => this.loadDetail(), DETAIL_DELAY_MS);
    this.#onViewChange();
  }

  loadDetail() {
    if (!this.hasOriginal) return;
    const { view, image } = this;
    const x = Math.max(0, Math.floor(view.left));
    const y = Math.max(0, Math.floor(view.top));
    const width = Math.min(image.width, Math.ceil(view.right)) - x;
    const height = Math.min(image.height, Math.ceil(view.bottom)) - y;
    const box = { x, y, width, height };
    const layer = this.#createLayer("get_region", { ...box, zoom: this.zoom * devicePixelRatio }, box);
    layer.addEventListener("error", () => layer.remove());
    layer.addEventListener("load", () => {
      while (layer.previousSibling?.previousSibling) layer.previousSibling.remove(); // keeps the overview
    });
    this.#layers.append(layer);
  }

  pan(deltaX, deltaY) {
    this.setView({ x: this.centre.x + deltaX / this.zoom, y: this.centre.y + deltaY / this.zoom }, this.zoom);
  }

  zoomBy(factor, pivot = this.centre) {
    const zoom = Math.min(this.zoom * factor, MAX_ZOOM);
    if (zoom <= this.#minZoom) return this.fit();
    const computeCentre = (axis) => pivot[axis] + ((this.centre[axis] - pivot[axis]) * this.zoom) / zoom;
    this.setView({ x: computeCentre("x"), y: computeCentre("y") }, zoom);
  }

  #toImagePoint({ clientX, clientY }) {
    const { left, top } = this.node.getBoundingClientRect();
    return { x: this.view.x + (clientX - left) / this.zoom, y: this.view.y + (clientY - top) / this.zoom };
  }

  #handleWheel(event) {
    event.preventDefault();
    const deltaPx = event.deltaY * (event.deltaMode ? 30 : 1);
    if (this.image) this.zoomBy(Math.exp(-clamp(deltaPx, -150, 150) / 350), this.#toImagePoint(event));
  }

  #startDrag(startEvent) {
    if (!this.image) return;
    const controller = new AbortController();
    const addListener = (name, listener) => this.node.addEventListener(name, listener, { signal: controller.signal });
    let lastEvent = startEvent;
    this.#hasDragged = false;
    this.node.setPointerCapture(startEvent.pointerId);
    addListener("pointermove", (event) => {
      const deltaX = lastEvent.clientX - event.clientX;
      const deltaY = lastEvent.clientY - event.clientY;
      if (!this.#hasDragged && Math.hypot(deltaX, deltaY) < DRAG_THRESHOLD_PX) return;
      this.#hasDragged = true;
      this.pan(deltaX, deltaY);
      lastEvent = event;
    });
    for (const name of ["pointerup", "pointercancel"]) addListener(name, () => controller.abort());
  }
}
