// What the pages ask of the server, and the key that they ask with.
"use strict";

const TIMEOUT_MS = 10000;

class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// Behind a proxy, several servers can share one origin, and each has its own key.
const SERVER_URL = new URL(".", location).href;
const KEY_NAME = `lowbit-key ${SERVER_URL}`;
const otherTabs = new BroadcastChannel(KEY_NAME);

// The key is never written to disk. A new tab gets it from one that is open.
const storedKey = {
  get: () => sessionStorage.getItem(KEY_NAME),
  set: (key) => sessionStorage.setItem(KEY_NAME, key),
  forget: () => sessionStorage.removeItem(KEY_NAME),
  forgetInEveryTab() {
    storedKey.forget();
    otherTabs.postMessage({ forget: true });
  },
  askOtherTabs: () => otherTabs.postMessage({ wanted: true }),
  onArrival() {},
};

otherTabs.addEventListener("message", ({ data }) => {
  if (data.wanted && storedKey.get()) otherTabs.postMessage({ key: storedKey.get() });
  if (data.key && !storedKey.get()) {
    storedKey.set(data.key);
    storedKey.onArrival();
  }
  if (data.forget && storedKey.get()) {
    storedKey.forget();
    location.reload();
  }
});

async function ask(path, method = "GET", key = storedKey.get()) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const reply = await fetch(path, { method, headers, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => ({}));
  throw new HttpError(reply.status, body.error ?? `The server answered ${reply.status}.`);
}

async function askJson(path, method, key) {
  return (await ask(path, method, key)).json();
}

// Without a version, the path of the model's default.
function versionPath({ name, version }) {
  const model = `v2/models/${encodeURIComponent(name)}`;
  return version ? `${model}/versions/${encodeURIComponent(version)}` : model;
}
