// HTTP requests to the server, including reconnection after a restart.

const SLOW_REQUEST_MS = 3000;
const PROBE_TIMEOUT_MS = 3000;
const TOKEN_BYTES = 20;
const DOWNLOAD_URL_LIFETIME_MS = 60_000;
export const OFFLINE_MESSAGE = "bloodfilm does not answer. Start it again, and this page will carry on.";

/** @type {Record<string, any>} The response of `get_settings`. */
export const workspace = {};
export const connection = new EventTarget(); // dispatches "change" when `isOnline()` or the token changes
export const clientId = crypto.randomUUID(); // identifies this page load in edits
let token = new URL(import.meta.url).pathname.split("/")[1];
let online = true;
let isProbing = false;
let signInHandler = null;
let signInPromise = null;
let signInCount = 0;
/** @type {Record<string, string>} Sent with every request. */
export const requestHeaders = {};

/** `handler` resolves once the page has a session again. Requests that got status 401 are then repeated. */
export const setSignInHandler = (handler) => (signInHandler = handler);
export const hasPermission = (permission) => workspace.permissions.includes(permission);
export const isOnline = () => online;
export const buildUrl = (route, query = {}) => `/${token}/api/${route}?${new URLSearchParams(query)}`;
export const getColour = (name) => workspace.colours[name] ?? "#66707c";

export class ApiError extends Error {
  isUserFacing = true;
  status = 0; // of the HTTP response, if there was one

  /**
   * @param {string} message
   * @param {boolean} [retryable] Whether the same request may succeed later.
   * @param {string} [field] The name of the form field that caused the error.
   */
  constructor(message, retryable = false, field = undefined) {
    super(/^[a-z]+ /.test(message) ? message[0].toUpperCase() + message.slice(1) : message);
    this.retryable = retryable;
    this.field = field;
  }
}

function setOnline(value) {
  if (online === value) return;
  online = value;
  connection.dispatchEvent(new Event("change"));
}

/** Each server run has a new token, which only a page that holds the workspace key can derive. */
async function deriveToken(runId) {
  const encode = (text) => new TextEncoder().encode(text);
  const algorithm = { name: "HMAC", hash: "SHA-256" };
  const key = await crypto.subtle.importKey("raw", encode(workspace.key), algorithm, false, ["sign"]);
  const digest = new Uint8Array(await crypto.subtle.sign("HMAC", key, encode(`${runId}:${location.port}`)));
  return [...digest.slice(0, TOKEN_BYTES)].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Resolves to null if the connection fails. */
async function fetchWithTokenRefresh(route, query, options) {
  const response = await fetch(buildUrl(route, query), options).catch(() => null);
  const runId = response?.status === 403 && workspace.key && response.headers.get("bloodfilm-run");
  if (!runId) return response;
  token = await deriveToken(runId);
  const retryResponse = await fetch(buildUrl(route, query), options).catch(() => null);
  if (retryResponse && retryResponse.status !== 403) {
    history.replaceState(null, "", `/?token=${token}${location.hash}`);
    connection.dispatchEvent(new Event("change"));
  }
  return retryResponse;
}

async function fetchWithSignIn(route, query, options) {
  const initialCount = signInCount;
  const response = await fetchWithTokenRefresh(route, query, { ...options, headers: requestHeaders });
  if (response?.status !== 401 || !signInHandler) return response;
  if (initialCount === signInCount) {
    await (signInPromise ??= signInHandler().then(() => {
      signInCount++;
      signInPromise = null;
    }));
  }
  return fetchWithSignIn(route, query, options);
}

/** Distinguishes a slow request from a frozen server, which does not serve even a static file. */
async function probeServer() {
  if (isProbing) return;
  isProbing = true;
  const options = { method: "HEAD", signal: AbortSignal.timeout(PROBE_TIMEOUT_MS) };
  await fetch(`/${token}/icon.svg`, { ...options, cache: "no-store" }).then(
    (response) => response.ok && setOnline(true),
    () => setOnline(false),
  );
  isProbing = false;
}

/** Resolves to a successful response, or rejects with an `ApiError`. */
export async function sendRequest(route, query, options = {}) {
  const probeTimer = setInterval(probeServer, SLOW_REQUEST_MS);
  const response = await fetchWithSignIn(route, query, options).finally(() => clearInterval(probeTimer));
  if (options.signal?.aborted) throw new ApiError("Cancelled.");
  // Under `bloodfilm serve`, status 403 refuses a role. Otherwise it means that another server has this port.
  setOnline(Boolean(response) && (response.status !== 403 || Boolean(workspace.account)));
  if (!online) throw new ApiError(OFFLINE_MESSAGE, true);
  if (response.ok) return response;
  const { error, field } = await response.json().catch(() => ({ error: "bloodfilm could not do that." }));
  throw Object.assign(new ApiError(error, response.status === 503, field), { status: response.status });
}

const parseJson = (response) =>
  response.json().catch(() => Promise.reject(new ApiError("The answer was cut short.", true)));

export const getJson = (route, query) => sendRequest(route, query).then(parseJson);
export const postJson = (route, body = {}) =>
  sendRequest(route, {}, { method: "POST", body: JSON.stringify(body) }).then(parseJson);
export const putFile = (route, query, body, signal) =>
  sendRequest(route, query, { method: "PUT", body, signal }).then(parseJson);

export async function loadWorkspace() {
  Object.assign(workspace, await getJson("get_settings"));
  if (workspace.account) requestHeaders["bloodfilm-username"] = encodeURIComponent(workspace.account.username);
}

/** Saves the body of `response` as a download. */
export async function saveResponse(response, fileName) {
  const href = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_URL_LIFETIME_MS);
}
