// One version of one model: its row in the table, and its recent history. All text is set as text.
"use strict";

const RATE_SECONDS = 5;
const LATENCY_SECONDS = 10; // the server's percentiles are of this long, up to the latest request
const FAILING_SECONDS = 60;
const RATES = ["requests", "jobs", "failed"];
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

function countsOf({ inference_stats: { success, fail }, job_outcomes: { success: jobs, ...failedJobs } }) {
  return { requests: success.count, jobs, failed: Object.values(failedJobs).reduce((a, b) => a + b, fail.count) };
}

function describeFailures({ count, last_code }) {
  return count === 1 ? `The last call failed: ${last_code}` : `The last ${count.toLocaleString("en")} calls failed: ${last_code}`;
}

class Row {
  samples = [];
  element = document.querySelector("#row").content.firstElementChild.cloneNode(true);
  choice = this.element.querySelector("input");
  link = this.element.querySelector("a");
  #counts = null;
  #reportedDigest = null;

  constructor(entry) {
    document.querySelectorAll("thead th").forEach((heading, column) => {
      if (column && heading.textContent) this.element.cells[column].dataset.label = heading.textContent;
    });
    this.label = `${entry.name}, version ${entry.version}`;
    this.path = versionPath(entry);
    this.link.href = `${this.path}/report?format=html`;
    this.#fill({ name: entry.name, version: entry.version, error: "–" });
  }

  // `statistics` is missing for a version that is not loaded.
  update(entry, statistics, seconds) {
    const sample = this.#record(statistics, seconds);
    const [requests, jobs, failed] = RATES.map((name) => (statistics ? this.#rate(name, RATE_SECONDS) : null));
    const failures = statistics?.failures_in_a_row;
    const isFailing = entry.state === "READY" && failures?.seconds_ago < FAILING_SECONDS && !requests && !jobs;
    this.#fill({
      default: entry.pinned ? "pinned" : entry.default ? "default" : entry.staged ? "staged" : "",
      state: isFailing ? "failing" : entry.state.toLowerCase(),
      reason: [isFailing && describeFailures(failures), entry.reason].filter(Boolean).join(". "),
      precision: entry.precision ?? "–",
      size: size(entry.size_bytes),
      workers: statistics?.workers ?? "–",
      busy: statistics ? `${statistics.busy_workers} busy` : "",
      queued: statistics?.queued ?? "–",
      rate: figure(requests),
      jobs: figure(jobs),
      failed: figure(failed),
      p50: figure(sample.p50),
      p99: figure(sample.p99),
    });
    this.#cell("state").className = `badge ${isFailing ? "bad" : ({ READY: "good", UNAVAILABLE: "bad" }[entry.state] ?? "")}`;
    this.#cell("failed").classList.toggle("bad", failed > 0);
    this.link.hidden = !entry.digest;
    if (!entry.digest) {
      this.#reportedDigest = null;
      this.#fill({ error: "–", evidence: "", share: "" });
    } else if (entry.digest !== this.#reportedDigest) this.#readReport(entry);
  }

  // For when the server does not answer.
  showUnknown(seconds) {
    this.#record(null, seconds);
    this.#fill({ state: "unknown", reason: "", workers: "–", busy: "", queued: "–", rate: "–", jobs: "–", failed: "–", p50: "–", p99: "–" });
    this.#cell("state").className = "badge quiet";
    this.#cell("failed").classList.remove("bad");
  }

  #record(statistics, seconds) {
    const before = this.#counts;
    const now = (this.#counts = statistics && { seconds, ...countsOf(statistics) });
    const sample = { seconds };
    this.samples = [...this.samples.filter((old) => seconds - old.seconds <= HISTORY_SECONDS), sample];
    // Counts fall when the server restarts or the version is loaded again.
    if (before && now && RATES.every((name) => now[name] >= before[name])) {
      sample.interval = seconds - before.seconds;
      for (const name of RATES) sample[name] = (now[name] - before[name]) / sample.interval;
      if (this.#rate("requests", LATENCY_SECONDS)) Object.assign(sample, statistics.latency_ms.request);
    }
    return sample;
  }

  // The mean over the last `seconds`, or null if nothing was measured in them.
  #rate(name, seconds) {
    const since = this.samples.at(-1).seconds - seconds;
    const recent = this.samples.filter((sample) => sample.interval && sample.seconds > since);
    const sum = (value) => recent.reduce((total, sample) => total + value(sample) * sample.interval, 0);
    return recent.length ? sum((sample) => sample[name]) / sum(() => 1) : null;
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
