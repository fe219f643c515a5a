// Show a photo and the task's answer. The work directory is ./out, or the page's ?work_dir=PATH.

import { loadTask } from "./task.js";

const MOST_CLASSES = 5;
const [input, status, canvas, table] = ["#photo", "#status", "canvas", "table"].map((selector) =>
  document.querySelector(selector),
);
const context = canvas.getContext("2d", { willReadFrequently: true });

function say(text, isError = false) {
  status.textContent = text;
  status.classList.toggle("error", isError);
}

/** Draw the photo upright, on white and without its colour profile, and return its pixels. */
async function draw(file) {
  const photo = await createImageBitmap(file, { colorSpaceConversion: "none" });
  [canvas.width, canvas.height] = [photo.width, photo.height];
  context.fillStyle = "white";
  context.fillRect(0, 0, photo.width, photo.height);
  context.drawImage(photo, 0, 0);
  return context.getImageData(0, 0, photo.width, photo.height);
}

function drawBox({ label, box: [x0, y0, x1, y1] }) {
  const size = (14 * canvas.width) / canvas.clientWidth; // 14 pixels on the screen
  context.font = `${size}px system-ui, sans-serif`;
  context.textBaseline = "top";
  context.lineWidth = size / 7;
  context.strokeStyle = context.fillStyle = "#ffd400";
  context.strokeRect(x0, y0, x1 - x0, y1 - y0);
  const [x, y] = [Math.max(x0, 0), Math.max(y0, 0)];
  context.fillRect(x, y, context.measureText(label).width + size / 2, 1.3 * size);
  context.fillStyle = "black";
  context.fillText(label, x + size / 4, y + 0.15 * size);
}

function addRow({ label, score, box }) {
  const row = table.insertRow();
  const cells = [score.toFixed(3), label, ...(box ? [box.map(Math.round).join(", ")] : [])];
  for (const text of cells) row.insertCell().textContent = text; // a label is never markup
}

async function show(task, file) {
  input.disabled = true;
  table.replaceChildren();
  canvas.width = 0;
  say("Running.");
  try {
    const pixels = await draw(file);
    const start = performance.now();
    const found = await task.answer(pixels);
    const hasBoxes = task.name === "object-detection";
    say(`${found.length ? "Done" : "Nothing found"} in ${Math.round(performance.now() - start)} ms.`);
    (hasBoxes ? found : found.slice(0, MOST_CLASSES)).forEach(addRow);
    if (hasBoxes) found.toReversed().forEach(drawBox); // the best on top
  } catch (error) {
    say(`${file.name}: ${error.message ?? error}`, true);
  }
  input.disabled = false;
}

const workDir = new URLSearchParams(location.search).get("work_dir") ?? "out";
try {
  const folder = new URL(`${workDir}/`, location);
  if (folder.origin !== location.origin) throw new Error("It must be on the page's own server.");
  say(`Loading ${workDir}.`);
  const task = await loadTask(folder);
  input.addEventListener("change", () => input.files.length && show(task, input.files[0]));
  input.disabled = false;
  say(`Ready for ${task.name}. Choose a photo; it stays on this device.`);
} catch (error) {
  say(`No task could be opened in ${workDir}. ${error.message ?? error}`, true);
}
