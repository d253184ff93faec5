// The "try it" panel: sends a text, a query with documents, or an image, and shows the answer and its curl command.
"use strict";

const tryIt = (() => {
  const PATHS = { embed: "v1/embeddings", rerank: "v2/rerank", classify: "v1/classify" };
  const SHOWN_LABELS = 5;
  const SHOWN_VALUES = 8;
  const part = (name) => document.getElementById(`try-${name}`);
  let models = [];
  let listed = null; // what the table showed when the models were last asked for
  let image = null;
  let attempts = 0;

  const chosenModel = () => models.find(({ id }) => id === part("model").value);
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

  // The fields of the request, other than an image.
  function fields({ id, task, input }) {
    const given = { model: id, ...(task === "classify" && { top_k: SHOWN_LABELS }) };
    if (input === "image") return given;
    if (task !== "rerank") return { ...given, input: part("text").value };
    const documents = part("documents").value.split("\n").filter((line) => line.trim());
    return { ...given, query: part("query").value, documents };
  }

  function curlCommand(model) {
    const lines = [`curl ${quoted(SERVER_URL + PATHS[model.task])}`];
    if (storedKey.get()) lines.push('-H "Authorization: Bearer $LOWBIT_API_KEY"');
    if (model.input === "image") {
      const name = (image?.name ?? "photo.jpg").replace(/["\\]/g, "\\$&");
      const options = Object.entries(fields(model)).map(([key, value]) => `--form-string ${quoted(`${key}=${value}`)}`);
      lines.push(...options, `-F ${quoted(`file=@"${name}"`)}`);
    } else {
      lines.push("-H 'Content-Type: application/json'", `-d ${quoted(JSON.stringify(fields(model)))}`);
    }
    return lines.join(" \\\n  ");
  }

  function showForm() {
    const model = chosenModel();
    part("panel").hidden = !model;
    if (!model) return;
    const shown = model.input === "image" ? "image" : model.task === "rerank" ? "rerank" : "text";
    for (const group of part("form").querySelectorAll("[data-for]")) group.hidden = group.dataset.for !== shown;
    part("send").textContent = model.task[0].toUpperCase() + model.task.slice(1);
    part("curl").textContent = curlCommand(model);
  }

  function showAnswer(summary, scored = [], failed = false) {
    part("summary").textContent = summary;
    part("summary").className = failed ? "bad" : "";
    part("scores").replaceChildren(
      ...scored.map(([text, score]) => {
        const row = part("score").content.cloneNode(true);
        row.querySelector("meter").value = score;
        row.querySelector("span").textContent = score.toPrecision(3);
        row.querySelector("bdi").textContent = text;
        return row;
      }),
    );
  }

  function showReply(task, sent, reply, took) {
    if (task === "embed") {
      const vector = reply.data[0].embedding;
      const start = vector.slice(0, SHOWN_VALUES).map((value) => value.toFixed(4));
      showAnswer(`${vector.length} numbers in ${took}: ${start.join(", ")}${vector.length > SHOWN_VALUES ? ", …" : ""}`);
    } else if (task === "rerank") {
      showAnswer(`Ranked in ${took}.`, reply.results.map((each) => [sent.documents[each.index], each.relevance_score]));
    } else {
      showAnswer(`Classified in ${took}.`, reply.data[0].labels.map(({ label, score }) => [label, score]));
    }
  }

  async function send() {
    const [model, attempt] = [chosenModel(), ++attempts];
    const sent = fields(model);
    let body = JSON.stringify(sent);
    if (model.input === "image") {
      if (!image) return showAnswer("Choose or drop an image first.", [], true);
      body = new FormData();
      for (const [name, value] of Object.entries({ ...sent, file: image })) body.append(name, value);
    }
    showAnswer("Waiting for the model…");
    const headers = storedKey.get() ? { Authorization: `Bearer ${storedKey.get()}` } : {};
    const started = performance.now();
    try {
      const answer = await fetch(PATHS[model.task], { method: "POST", headers, body });
      const reply = await answer.json().catch(() => ({}));
      if (!answer.ok) throw new Error(reply.error?.message ?? reply.error ?? `The server answered ${answer.status}.`);
      if (attempt === attempts) showReply(model.task, sent, reply, `${Math.round(performance.now() - started)} ms`);
    } catch (error) {
      if (attempt === attempts) showAnswer(error.message, [], true);
    }
  }

  function takeImage(file) {
    if (!file || chosenModel().input !== "image") return;
    image = file;
    const reader = new FileReader();
    reader.onload = () => Object.assign(part("preview"), { src: reader.result, hidden: false });
    reader.readAsDataURL(file);
    showForm();
    send();
  }

  part("form").addEventListener("input", showForm);
  part("form").addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  part("model").addEventListener("change", () => {
    attempts++;
    showAnswer("");
  });
  part("file").addEventListener("change", ({ target }) => takeImage(target.files[0]));
  part("panel").addEventListener("dragover", (event) => event.preventDefault());
  part("panel").addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    part("file").files = event.dataTransfer.files;
    takeImage(event.dataTransfer.files[0]);
  });

  return {
    // Asks which models have a task, whenever the repository's index has changed.
    async follow(index) {
      const now = JSON.stringify(index.map((entry) => [entry.name, entry.digest, entry.default]));
      if (now === listed) return;
      models = (await askJson("v1/models")).data.filter(({ task }) => task);
      listed = now;
      const before = part("model").value;
      part("model").replaceChildren(...models.map(({ id, task }) => new Option(`${id} (${task})`, id, false, id === before)));
      showForm();
    },
  };
})();
