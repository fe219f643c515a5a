// Run an image task from its work directory, as "From another language" in docs/tasks.md says.

// This build is the one that the onnxruntime-web config checks in. The WebGPU build has no float64.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

const ANSWERS = { "image-classification": ranked, "object-detection": detections };

/** Return the task's name, and a function from an ImageData to what `load_task` would give. */
export async function loadTask(folder) {
  const task = await (await get(new URL("task.json", folder))).json();
  if (task.format_version !== 1) throw new Error("This page reads only format 1 of task.json.");
  if (!Object.hasOwn(ANSWERS, task.task)) {
    throw new Error(`This page classifies images or detects objects, and the task is ${task.task}.`);
  }
  const labels = await (await get(new URL(task.labels, folder))).json();
  const sessions = new Map();
  for (const [role, stem] of Object.entries(task.parts)) sessions.set(role, await open(folder, stem));

  async function answer(pixels) {
    const [rgba, rgb] = [pixels.data, new Uint8Array(3 * pixels.height * pixels.width)];
    for (let i = 0; i < rgb.length; i++) rgb[i] = rgba[i + Math.floor(i / 3)];
    const image = new ort.Tensor("uint8", rgb, [pixels.height, pixels.width, 3]);
    let values = {};
    for (const [role, session] of sessions) {
      values = await run(session, values, role === "network" ? null : image);
    }
    return ANSWERS[task.task](values, labels, task.settings);
  }
  return { name: task.task, answer };
}

async function get(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url.pathname} can't be read (HTTP ${response.status}).`);
  return response;
}

/** The manifest beside a part lists its files: the graph, and then any that hold its weights. */
async function open(folder, stem) {
  const manifestUrl = new URL(stem.includes("/") ? "steps/manifest.json" : "manifest.json", folder);
  const manifest = await (await get(manifestUrl)).json();
  if (manifest.backend !== "onnxruntime") {
    throw new Error(`The files are for ${manifest.backend}. Deploy with onnxruntime-web.`);
  }
  const { files } = manifest.parts.find(({ name }) => name === stem.split("/").pop()).artifact;
  const [graph, ...externalData] = await Promise.all(
    files.map(async (path) => {
      const response = await get(new URL(encodeURIComponent(path), manifestUrl));
      return { path, data: new Uint8Array(await response.arrayBuffer()) };
    }),
  );
  return ort.InferenceSession.create(graph.data, { externalData, logSeverityLevel: 3 });
}

/** Feed a part the outputs of the one before it: by name, or in order if a config renamed them. */
async function run(session, earlier, image) {
  const takesImage = image && session.inputNames.includes("image");
  const names = session.inputNames.filter((name) => !(takesImage && name === "image"));
  const keys = names.every((name) => name in earlier) ? names : Object.keys(earlier);
  const feeds = Object.fromEntries(names.map((name, i) => [name, earlier[keys[i]]]));
  return session.run(takesImage ? { ...feeds, image } : feeds);
}

function ranked({ scores }, labels) {
  return Array.from(scores.data, (score, i) => ({ label: labels[i], score })).sort(bestFirst);
}

function detections(outputs, labels, { threshold }) {
  const [boxes, scores, classes] = ["boxes", "scores", "labels"].map((name) => {
    const tensor = outputs[name] ?? outputs[`output.0.${name}`];
    if (!tensor) throw new Error(`No output is named ${name}. Deploy without output_names.`);
    return tensor.data;
  });
  const rows = Array.from(scores, (score, i) => ({
    label: labels[Number(classes[i])],
    score,
    box: Array.from(boxes.subarray(4 * i, 4 * i + 4)),
  }));
  return rows.filter(({ score }) => score > threshold).sort(bestFirst);
}

function bestFirst(a, b) {
  return b.score - a.score;
}
