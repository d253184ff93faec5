// The API's documentation: openapi.json in Swagger UI, with a ready request for each loaded model on top.
"use strict";

const INFER = "/v2/models/{name}/infer";
const TASKS = { "/v1/embeddings": "embed", "/v1/rerank": "rerank", "/v2/rerank": "rerank", "/v1/classify": "classify" };
const LAST_TAGS = ["statistics", "health"];

let generic = null; // openapi.json as the server sends it
let latestShowing = 0;

function setBody(operation, body) {
  operation.requestBody.content["application/json"].example = body ?? '{"inputs": []}';
}

// The inference route for one model, with nothing left to fill in.
function operationFor({ name, body, is_guess }, index) {
  const operation = structuredClone(generic.paths[INFER].post);
  setBody(operation, body);
  const description = !body
    ? "This model's inputs are too large to show here. Send them as binary tensors, as the Python client does."
    : is_guess
      ? "The inputs' free sizes are a guess, so the model may need others."
      : "Press Execute to run the model on synthetic inputs, or put in your own.";
  return { ...operation, tags: ["inference"], operationId: `run_${index}`, summary: `Run ${name}`, description, parameters: [] };
}

// Makes the other routes' examples name a model that exists.
function adoptModel(operation, path, model) {
  if (!path.startsWith("/v2/models/") || path.includes("/variables/")) return;
  for (const parameter of operation.parameters ?? []) {
    if (parameter.in === "path" && parameter.name in model) parameter.example = model[parameter.name];
  }
  if (/\/(infer|jobs)$/.test(path)) setBody(operation, model.body);
}

// Makes a task's example name a model that does it, and send an image if that is what it takes.
function adoptTaskModel(operation, task, models) {
  const able = models.filter((model) => model.task === task);
  const model = able.find(({ takes_images }) => !takes_images) ?? able[0];
  if (!model) return;
  const { example } = operation.requestBody.content["application/json"];
  example.model = model.name;
  if (model.takes_images) example.input = Object.assign(document.createElement("canvas"), { width: 1, height: 1 }).toDataURL();
}

function describe(models, note) {
  const spec = structuredClone(generic);
  const tags = new Set(["inference"]);
  const [smallest] = models.filter((model) => model.body).sort((a, b) => a.body.length - b.body.length);
  for (const [path, operations] of Object.entries(spec.paths)) {
    for (const operation of Object.values(operations)) {
      if (path.endsWith("/infer")) operation.tags = ["inference"];
      if (smallest) adoptModel(operation, path, smallest);
      if (path in TASKS) adoptTaskModel(operation, TASKS[path], models);
      for (const tag of operation.tags) if (!LAST_TAGS.includes(tag)) tags.add(tag);
    }
  }
  const ready = models.map((model, index) => [`/${versionPath({ name: model.name })}/infer`, { post: operationFor(model, index) }]);
  spec.paths = { ...Object.fromEntries(ready), ...spec.paths };
  spec.tags = [...tags, ...LAST_TAGS].map((name) => (name === "inference" ? { name, description: note } : { name }));
  spec.servers = [{ url: SERVER_URL.slice(0, -1) }]; // with the prefix of any proxy
  return spec;
}

// Returns the key's role, if the server knows the key.
async function showModels(key) {
  const showing = ++latestShowing;
  let models = [];
  let note, role;
  try {
    ({ models, role } = await askJson("docs/examples", "GET", key));
    note = models.length ? "Open a model and press Execute." : "No model is loaded. Upload or compile one below.";
  } catch (error) {
    const advice = key ? "The server refused that key. Press Authorize and enter another." : "Press Authorize and enter a key, to get a request for each model.";
    note = error.status === 401 ? advice : "The models could not be listed.";
  }
  if (showing === latestShowing) ui.specActions.updateSpec(JSON.stringify(describe(models, note)));
  return role;
}

// Takes over the key that the status page was given.
async function useStoredKey() {
  if (!generic) return;
  const role = await showModels(storedKey.get());
  if (role) ui.preauthorizeApiKey(`${role}_key`, storedKey.get());
}

const listModelsWithNewKey = (authorize) => (boxes) => {
  const key = Object.values(boxes)[0]?.value;
  if (key !== storedKey.get()) showModels(key);
  return authorize(boxes);
};

const forgetStoredKey = (logout) => (boxes) => {
  storedKey.forgetInEveryTab();
  return logout(boxes);
};

// Swagger UI would give each of a tensor's values a line of its own.
function keepExamplesAsWritten() {
  const write = this.fn.getSampleSchema;
  this.fn.getSampleSchema = (schema, type, config, example) =>
    typeof example === "string" ? example : write(schema, type, config, example);
}

const ui = SwaggerUIBundle({
  dom_id: "#reference",
  deepLinking: true,
  tryItOutEnabled: true,
  syntaxHighlight: false, // an image is too many values to colour
  validatorUrl: null, // or it would send the document's address to swagger.io
  plugins: [
    { statePlugins: { auth: { wrapActions: { authorize: listModelsWithNewKey, logout: forgetStoredKey } } } },
    { afterLoad: keepExamplesAsWritten },
  ],
});

storedKey.onArrival = useStoredKey;
if (!storedKey.get()) storedKey.askOtherTabs();
askJson("openapi.json").then(
  (spec) => {
    generic = spec;
    return useStoredKey();
  },
  (error) => (document.querySelector("#reference").textContent = `openapi.json could not be read: ${error.message}`),
);
