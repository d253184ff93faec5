// What the status page asks of the server, and the key that it asks with.
"use strict";

const TIMEOUT_MS = 10000;

class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

const storedKey = {
  get: () => sessionStorage.getItem("lowbit-key"),
  set: (key) => sessionStorage.setItem("lowbit-key", key),
  forget: () => sessionStorage.removeItem("lowbit-key"),
};

async function ask(path, method = "GET") {
  const headers = storedKey.get() ? { Authorization: `Bearer ${storedKey.get()}` } : {};
  const reply = await fetch(path, { method, headers, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => ({}));
  throw new HttpError(reply.status, body.error ?? `The server answered ${reply.status}.`);
}

async function askJson(path, method) {
  return (await ask(path, method)).json();
}

function versionPath({ name, version }) {
  return `v2/models/${encodeURIComponent(name)}/versions/${encodeURIComponent(version)}`;
}
