// The status page: asks the server once a second, and keeps the table and the charts current.
"use strict";

const POLL_MS = 1000;
const PATIENCE_MS = 3000; // after this, what the page shows can no longer be called current

const $ = (selector) => document.querySelector(selector);
const rows = new Map();
let chosen = null; // until the user chooses, the charts follow the busiest version
let timer = null;
let polling = false;

function showState(text, tone, detail) {
  $("#state").className = `badge ${tone}`;
  if ($("#state").textContent !== text) $("#state").textContent = text;
  $("#about").textContent = detail;
}

function showLogin(asking) {
  $("#refused").hidden = !(asking && storedKey.get());
  if (asking) storedKey.forget();
  $("#login").hidden = !asking;
  $("main").hidden = asking;
  $("#forget").hidden = !storedKey.get();
  if (asking) {
    showState("key needed", "", "");
    $("#key").focus();
  }
}

function showNoContact(text, detail) {
  showState(text, "bad", detail);
  for (const row of rows.values()) row.showUnknown(performance.now() / 1000);
  showCharts();
}

// A link cannot carry the key, so with one the report is fetched, and shown in a frame without scripts.
async function showReport(path) {
  const [frame, problem] = [$("#report iframe"), $("#report p")];
  try {
    frame.srcdoc = await (await ask(`${path}/report?format=html`)).text();
    problem.textContent = "";
  } catch (error) {
    frame.srcdoc = "";
    problem.textContent = error.message;
  }
  problem.hidden = !problem.textContent;
  $("#report").showModal();
}

// The server sends a browser here, with #name=...&version=..., when it opens a report that needs the key.
function showLinkedReport() {
  const wanted = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (wanted.name && !$("#report").open) return showReport(versionPath(wanted));
}

function addRow(entry) {
  const row = new Row(entry);
  row.choice.addEventListener("click", () => {
    chosen = row;
    showCharts();
  });
  row.link.addEventListener("click", (event) => {
    if (!storedKey.get() || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    showReport(row.path);
  });
  rows.set(row.path, row);
  return row;
}

function showModels(entries, statistics) {
  const seconds = performance.now() / 1000;
  const statisticsByPath = new Map(statistics.map((found) => [versionPath(found), found]));
  const listed = new Set(entries.map(versionPath));
  for (const [path, row] of rows) {
    if (listed.has(path)) continue;
    rows.delete(path);
    row.element.remove();
  }
  entries.forEach((entry, position) => {
    const row = rows.get(versionPath(entry)) ?? addRow(entry);
    row.update(entry, statisticsByPath.get(row.path), seconds);
    const occupant = $("tbody").children[position] ?? null;
    if (occupant !== row.element) $("tbody").insertBefore(row.element, occupant);
  });
  $("#empty").hidden = rows.size > 0;
}

function showCharts() {
  const traffic = (row) => row.samples.reduce((sum, { requests, jobs, failed }) => sum + (requests + jobs + failed || 0), 0);
  const busiest = () => [...rows.values()].sort((one, other) => traffic(other) - traffic(one))[0];
  const row = rows.get(chosen?.path) ?? busiest();
  $("#charts").hidden = !row;
  if (!row) return;
  row.choice.checked = true;
  $("#charted").textContent = row.label;
  drawChart($("#throughput"), row.samples, { requests: "blue", jobs: "violet", failed: "bad" });
  drawChart($("#latency"), row.samples, { p50: "blue", p95: "violet", p99: "amber" });
}

async function refresh() {
  const about = await askJson("v2");
  const [entries, statistics, problem] = await Promise.all([
    askJson("v2/repository/index", "POST"),
    askJson("v2/models/stats"),
    ask("v2/health/ready").then(() => null, (error) => error.message),
  ]);
  showLogin(false);
  showState(problem ? "not ready" : "ready", problem ? "bad" : "good", problem ?? `${about.version} · ${about.isa} kernels`);
  showModels(entries, statistics.model_stats);
  showCharts();
  await tryIt.follow(entries);
}

async function poll() {
  if (polling) return;
  polling = true;
  clearTimeout(timer);
  const key = storedKey.get();
  const impatience = setTimeout(showNoContact, PATIENCE_MS, "not answering", "Waiting for the server.");
  try {
    await refresh();
    clearTimeout(impatience);
    await showLinkedReport();
  } catch (error) {
    if (error.status !== 401) {
      const refused = error instanceof HttpError;
      showNoContact(refused ? "error" : "unreachable", refused ? error.message : "Trying again every second.");
    } else if (key === storedKey.get()) { // or else another tab has sent its key meanwhile
      return showLogin(true);
    }
  } finally {
    clearTimeout(impatience);
    polling = false;
  }
  timer = setTimeout(poll, POLL_MS);
}

$("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  storedKey.set($("#key").value.trim());
  $("#key").value = "";
  poll();
});
$("#forget").addEventListener("click", () => {
  storedKey.forgetInEveryTab();
  location.reload();
});
$("#close-report").addEventListener("click", () => $("#report").close());
$("#report").addEventListener("close", () => history.replaceState(null, "", location.pathname + location.search));
storedKey.onArrival = poll;
if (!storedKey.get()) storedKey.askOtherTabs();
poll();
