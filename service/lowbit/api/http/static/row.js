// One version of one model: its row in the table, and its recent history. All text is set as text.
"use strict";

const EVIDENCE = { calibration: "held-back samples", "made-up": "synthetic inputs", nothing: "not measured" };

function size(bytes) {
  if (bytes == null) return "–";
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return `${figure(bytes / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function percent(fraction) {
  if (!Number.isFinite(fraction)) return "–";
  return fraction > 0 && fraction < 1e-5 ? "< 0.001%" : `${figure(100 * fraction)}%`;
}

class Row {
  samples = [];
  element = document.querySelector("#row").content.firstElementChild.cloneNode(true);
  choice = this.element.querySelector("input");
  link = this.element.querySelector("a");
  #counts = null;
  #reportedDigest = null;

  constructor(entry) {
    this.label = `${entry.name}, version ${entry.version}`;
    this.path = versionPath(entry);
    this.link.href = `${this.path}/report?format=html`;
    this.#fill({ name: entry.name, version: entry.version, error: "–" });
  }

  // `statistics` is missing for a version that is not loaded.
  update(entry, statistics, seconds) {
    const sample = this.#record(statistics, seconds);
    const recent = statistics?.latency_ms.request ?? {};
    this.#fill({
      default: entry.pinned ? "pinned" : entry.default ? "default" : entry.staged ? "staged" : "",
      state: entry.state.toLowerCase(),
      reason: entry.reason,
      precision: entry.precision ?? "–",
      size: size(entry.size_bytes),
      workers: statistics?.workers ?? "–",
      queued: statistics?.queued ?? "–",
      rate: figure(sample.succeeded),
      p50: figure(recent.p50),
      p99: figure(recent.p99),
    });
    this.#cell("state").className = `badge ${{ READY: "good", UNAVAILABLE: "bad" }[entry.state] ?? ""}`;
    this.link.hidden = !entry.digest;
    if (entry.digest && entry.digest !== this.#reportedDigest) this.#readReport(entry);
  }

  #record(statistics, seconds) {
    const before = this.#counts;
    const { success, fail } = statistics?.inference_stats ?? {};
    const now = (this.#counts = statistics && { seconds, succeeded: success.count, failed: fail.count });
    const sample = { seconds };
    // Counts fall when the server restarts or the version is loaded again.
    if (before && now && now.succeeded >= before.succeeded && now.failed >= before.failed) {
      for (const name of ["succeeded", "failed"]) sample[name] = (now[name] - before[name]) / (seconds - before.seconds);
      if (sample.succeeded) Object.assign(sample, statistics.latency_ms.request);
    }
    this.samples = [...this.samples.filter((old) => seconds - old.seconds <= HISTORY_SECONDS), sample];
    return sample;
  }

  async #readReport(entry) {
    this.#reportedDigest = entry.digest;
    const report = await askJson(`${this.path}/report`).catch(() => null);
    if (!report) {
      this.#reportedDigest = null; // the next update asks again
      return;
    }
    const errors = (report.outputs ?? []).map((output) => output.relative_error).filter(Number.isFinite);
    const share = entry.size_bytes / report.source_bytes;
    this.#fill({
      error: percent(Math.max(...errors)),
      evidence: EVIDENCE[report.measured_on] ?? "",
      share: share < 1 ? `${percent(share)} of source` : "",
    });
  }

  #cell(name) {
    return this.element.querySelector(`[data-cell="${name}"]`);
  }

  // Unchanged text is left alone, so that it stays selected.
  #fill(texts) {
    for (const [name, text] of Object.entries(texts)) {
      if (this.#cell(name).textContent !== String(text)) this.#cell(name).textContent = text;
    }
  }
}
