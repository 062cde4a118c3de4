// The phone's unsent photos. Each stays in IndexedDB, under its specimen's key, until the server has stored it.
const STORE_NAME = "photos";

/** @typedef {{name: string, queueKey: string, content: ArrayBuffer, error?: string}} QueuedPhoto */

/** @type {Map<string, QueuedPhoto>} By name. A photo that storage refuses is still sent from here. */
export const queuedPhotos = new Map();

function openDatabase() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("bloodfilm capture");
    request.onupgradeneeded = () => request.result.createObjectStore(STORE_NAME, { keyPath: "name" });
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Resolves to the result of `createRequest(objectStore)` once it is on disk. */
async function runTransaction(createRequest) {
  const database = await openDatabase();
  return new Promise((resolve, reject) => {
    const transaction = database.transaction(STORE_NAME, "readwrite", { durability: "strict" });
    const request = createRequest(transaction.objectStore(STORE_NAME));
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
    database.close(); // takes effect when the transaction ends
  });
}

export async function loadQueue() {
  for (const photo of await runTransaction((store) => store.getAll()).catch(() => []))
    queuedPhotos.set(photo.name, photo);
}

/** Resolves to whether the photo will survive closing the page. */
export async function enqueuePhoto(file, queueKey) {
  const timestamp = new Date().toISOString().replaceAll(/\D/g, "");
  const name = `phone-${timestamp}-${crypto.randomUUID().slice(0, 4)}${/\.\w+$/.exec(file.name)?.[0] ?? ".jpg"}`;
  const photo = { name, queueKey, content: await file.arrayBuffer() };
  const isStored = await runTransaction((store) => store.put(photo)).then(Boolean, () => false);
  queuedPhotos.set(name, photo);
  return isStored;
}

export async function deletePhoto({ name }) {
  queuedPhotos.delete(name);
  await runTransaction((store) => store.delete(name)).catch(() => {}); // the server stores a repeat only once
}
