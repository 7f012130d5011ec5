/** The page's controls. worker.js does the computation. */

/** @import { Manifest, Options, Result, WorkerRequest, WorkerResponse } from "./types.d.ts" */

const getElement = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const getInput = (/** @type {string} */ id) => /** @type {HTMLInputElement} */ (getElement(id));
const comparison = getElement("comparison");
const progressBar = /** @type {HTMLProgressElement} */ (getElement("progress"));
const video = /** @type {HTMLVideoElement} */ (getElement("video"));
const worker = new Worker("worker.js", { type: "module" });

/** @type {MediaStream | undefined} */
let cameraStream;
/** @type {"loading" | "ready" | "failed"} */
let modelState = "loading";
let sourceName = ""; // empty until there is a still image
let requestId = 0;
let seed = 0;
let isNewImage = false;

/** @param {WorkerRequest} request */
const send = (request, /** @type {Transferable[]} */ transfer = []) => worker.postMessage(request, transfer);

/**
 * @param {string} text
 * @param {"idle" | "busy" | "error"} state
 * @param {number} [fraction] without it, the progress bar is indeterminate
 */
function showStatus(text, state = "idle", fraction) {
  if (modelState === "failed") return; // its message stays
  if (getElement("status").textContent !== text) getElement("status").textContent = text;
  document.body.dataset.state = state;
  if (fraction === undefined) progressBar.removeAttribute("value");
  else progressBar.value = fraction;
}

/** @param {string} reason */
function showLoadError(reason) {
  showStatus(`The model did not load (${reason}). Reload the page.`, "error");
  modelState = "failed";
}

/** @returns {Options} */
function readOptions() {
  const colors = manifest.colorNames.map((name) => (getInput(`use_${name}`).checked ? getInput(name).value : null));
  const common = { strength: getInput("strength").valueAsNumber, seed, force: getInput("force").checked };
  return cameraStream ? { ...common, variant: "fast", colors: [] } : { ...common, variant: "quality", colors };
}

/** @param {Blob | ImageBitmap} [source] by default, the previous image */
function requestRestoration(source) {
  getInput("download").disabled = true;
  if (modelState === "ready" && !cameraStream) showStatus("Restoring…", "busy");
  const transfer = source instanceof ImageBitmap ? [source] : [];
  send({ type: "restore", id: ++requestId, source, options: readOptions() }, transfer);
}

/** @type {(source: Blob | ImageBitmap, name: string) => void} */
function openImage(source, name) {
  stopCamera(true);
  [sourceName, seed] = [name.replace(/\.\w+$/, "") || "image", 0];
  isNewImage = true;
  requestRestoration(source);
  window.scrollTo({ top: 0 });
}

/** @param {FileList | null | undefined} files */
function openFirstFile(files) {
  if (files?.length) openImage(files[0], files[0].name);
}

function applyOptions() {
  if (sourceName) requestRestoration(); // the camera's next frame reads them itself
}

/** @param {Result} result */
function describeResult({ faceCount, restoredCount, seconds, backend }) {
  const countFaces = (/** @type {number} */ count) => `${count} ${count === 1 ? "face" : "faces"}`;
  if (!faceCount) return cameraStream ? "No face in view. Point the camera at a portrait." : "No face found.";
  const time = cameraStream ? "" : ` in ${seconds.toFixed(1)} s on ${backend === "wasm" ? "WebAssembly" : "WebGPU"}`;
  const restored = restoredCount ? `Restored ${countFaces(restoredCount)}${time}. ` : "";
  const unchangedCount = faceCount - restoredCount;
  return restored + (unchangedCount ? `Left ${countFaces(unchangedCount)} unchanged: already a photograph.` : "");
}

/** @param {Result} result */
function showResult(result) {
  for (const name of /** @type {const} */ (["before", "after"])) {
    const canvas = /** @type {HTMLCanvasElement} */ (getElement(name));
    [canvas.width, canvas.height] = [result[name].width, result[name].height];
    comparison.style.setProperty("--aspect-ratio", String(canvas.width / canvas.height));
    canvas.getContext("bitmaprenderer")?.transferFromImageBitmap(result[name]);
  }
  if (isNewImage) moveDivider(result.faceX);
  if (isNewImage) getElement("force-label").hidden = !getInput("force").checked;
  isNewImage = comparison.hidden = false;
  getElement("force-label").hidden &&= !result.photoCount;
  getInput("download").disabled = Boolean(cameraStream) || !result.restoredCount;
  showStatus(describeResult(result), result.faceCount || cameraStream ? "idle" : "error");
  if (cameraStream) requestAnimationFrame(restoreFrame);
}

/** @param {number} fraction of the image's width */
function moveDivider(fraction) {
  getInput("split").valueAsNumber = 100 * fraction;
  comparison.style.setProperty("--split", `${getInput("split").value}%`);
}

/** @param {Blob} file */
function saveFile(file) {
  const link = Object.assign(document.createElement("a"), { download: `${sourceName}-restored.png` });
  link.href = URL.createObjectURL(file);
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  showStatus(`Saved ${link.download}, labeled as synthetic.`);
}

async function startCamera() {
  getInput("camera").disabled = true;
  try {
    cameraStream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
    cameraStream.getVideoTracks()[0].onended = () => stopCamera();
    video.srcObject = cameraStream;
    await video.play();
    [sourceName, isNewImage] = ["", false];
    moveDivider(0.1);
    document.body.classList.add("live");
    await restoreFrame();
  } catch (error) {
    stopCamera();
    showStatus(`The camera is unavailable (${error}). Allow it for this page, or choose an image.`, "error");
  }
  getInput("camera").disabled = false;
}

async function restoreFrame() {
  const frame = cameraStream && (await createImageBitmap(video));
  if (cameraStream) requestRestoration(frame);
}

function stopCamera(keepFrame = false) {
  if (!cameraStream) return;
  if (!keepFrame) comparison.hidden = true;
  for (const track of cameraStream.getTracks()) track.stop();
  cameraStream = undefined;
  requestId++; // discards the frame in progress
  document.body.classList.remove("live");
  showStatus("The camera is off.");
}

/** @param {string} url */
async function addExample(url) {
  const name = url.replace(/.*\/|\.\w+$/g, "");
  const button = getElement("examples").appendChild(document.createElement("button"));
  const image = Object.assign(button.appendChild(new Image()), { alt: `Example: ${name}` });
  const file = await (await fetch(url)).blob();
  image.src = URL.createObjectURL(file);
  button.onclick = () => openImage(file, name);
}

worker.onerror = (event) => showLoadError(event.message ?? "this browser cannot start the worker");
worker.onmessage = (/** @type {MessageEvent<WorkerResponse>} */ { data: response }) => {
  if ((response.id ?? requestId) !== requestId) return;
  if (response.type === "progress") {
    if (!(cameraStream && response.id)) showStatus(response.text, "busy", response.fraction);
  } else if (response.type === "ready") {
    modelState = "ready";
    if (sourceName) showStatus("Restoring…", "busy");
    else showStatus("Ready. Choose an image or an example.");
  } else if (response.type === "result") showResult(response.result);
  else if (response.type === "file") saveFile(response.file);
  else if (response.id === undefined) showLoadError(response.text);
  else {
    stopCamera();
    comparison.hidden = true; // it shows the previous image
    showStatus(response.text, "error");
  }
};

/** @type {Manifest} */
const manifest = await fetch("manifest.json", { cache: "no-cache" })
  .then((response) => response.json())
  .catch((error) => {
    showLoadError(error.message);
    throw error;
  });
getInput("strength").valueAsNumber = manifest.defaultStrength ?? 0;
getElement("strength-label").hidden = manifest.defaultStrength === null;
getElement("another").hidden = !manifest.acceptsSeed;
getElement("colors").hidden = !manifest.colorNames.length;

getElement("choose").onclick = () => getInput("file").click();
getInput("file").onchange = () => {
  openFirstFile(getInput("file").files);
  getInput("file").value = ""; // so that the same file can be chosen again
};
document.onpaste = (event) => openFirstFile(event.clipboardData?.files);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  openFirstFile(event.dataTransfer?.files);
};
getElement("camera").onclick = startCamera;
getElement("stop").onclick = () => stopCamera();
getElement("capture").onclick = async () => openImage(await createImageBitmap(video), "camera");
document.onvisibilitychange = () => document.hidden && stopCamera();
getInput("split").oninput = () => moveDivider(getInput("split").valueAsNumber / 100); // by the keyboard
comparison.onpointerdown = comparison.onpointermove = ({ buttons, offsetX, pointerId }) => {
  if (!buttons) return;
  comparison.setPointerCapture(pointerId);
  moveDivider(offsetX / comparison.clientWidth);
};
for (const name of manifest.colorNames) {
  getInput(name).oninput = () => Object.assign(getInput(`use_${name}`), { checked: true });
}
getElement("options").onchange = applyOptions;
getElement("another").onclick = () => {
  seed++;
  applyOptions();
};
getElement("download").onclick = () => {
  showStatus("Saving…", "busy");
  send({ type: "encode", id: requestId });
};

send({ type: "load", manifest, backend: new URLSearchParams(location.search).get("backend") });
await Promise.all(manifest.examples.map(addExample));
