// The status page: asks the server once a second, and keeps the table and the charts current.
"use strict";

const POLL_MS = 1000;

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

function addRow(entry) {
  const row = new Row(entry);
  row.choice.addEventListener("click", () => {
    chosen = row;
    showCharts();
  });
  // A link cannot carry the key, so with one the report is fetched, and shown in a frame without scripts.
  row.link.addEventListener("click", async (event) => {
    if (!storedKey.get()) return;
    event.preventDefault();
    try {
      $("#report iframe").srcdoc = await (await ask(row.link.href)).text();
      $("#report").showModal();
    } catch (error) {
      alert(error.message);
    }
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
  const traffic = (row) => row.samples.reduce((sum, { succeeded, failed }) => sum + (succeeded + failed || 0), 0);
  const busiest = () => [...rows.values()].sort((one, other) => traffic(other) - traffic(one))[0];
  const row = rows.get(chosen?.path) ?? busiest();
  $("#charts").hidden = !row;
  if (!row) return;
  row.choice.checked = true;
  $("#charted").textContent = row.label;
  drawChart($("#throughput"), row.samples, { succeeded: "blue", failed: "bad" });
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
}

async function poll() {
  if (polling) return;
  polling = true;
  clearTimeout(timer);
  try {
    await refresh();
    $("main").classList.remove("stale");
  } catch (error) {
    if (error.status === 401) return showLogin(true);
    const refused = error instanceof HttpError;
    showState(refused ? "error" : "unreachable", "bad", refused ? error.message : "Trying again every second.");
    $("main").classList.add("stale");
  } finally {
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
  storedKey.forget();
  location.reload();
});
$("#close-report").addEventListener("click", () => $("#report").close());
poll();
