/** Restores images off the main thread, one request at a time. */

import { createContext, readPixels } from "./canvas.js";
import { detectFaces, getCenterX, getDistance, getLandmarks } from "./detection.js";
import { backend, convertToImageData, loadRuntime, runGraph } from "./runtime.js";

/** @import { Face, Manifest, Options, WorkerRequest, WorkerResponse } from "./types.d.ts" */
/** @typedef {{original: ImageBitmap, pixels: ImageData, faces: Face[]}} Portrait */

const MAX_PREVIEW_SIZE = 2048;
const PNG_HEADER_LENGTH = 33; // the signature and the IHDR chunk

/** @type {Manifest} */
let manifest;
/** @type {Blob | ImageBitmap} */
let source;
/** @type {Portrait | undefined} */
let portrait;
/** @type {OffscreenCanvas} */
let restoredCanvas;
let latestId = 0;
let queue = Promise.resolve();

/** @param {WorkerResponse} response */
const respond = (response, /** @type {Transferable[]} */ transfer = []) => self.postMessage(response, { transfer });

self.onmessage = (/** @type {MessageEvent<WorkerRequest>} */ { data: request }) => {
  const id = request.type === "load" ? undefined : request.id;
  latestId = id ?? latestId;
  queue = queue
    .then(() => handleRequest(request))
    .catch((error) => respond({ type: "error", id, text: error?.message ?? String(error) }));
};

/** @param {WorkerRequest} request */
async function handleRequest(request) {
  if (request.type === "load") {
    manifest = request.manifest;
    await loadRuntime(manifest, request.backend, (loadedBytes, totalBytes) => {
      const text = `Loading the model: ${Math.round(loadedBytes / 1e6)} of ${Math.round(totalBytes / 1e6)} MB`;
      if (loadedBytes < totalBytes) respond({ type: "progress", text, fraction: loadedBytes / totalBytes });
      else respond({ type: "progress", text: "Starting the model…" });
    });
    respond({ type: "ready" });
  } else if (request.type === "encode") {
    const png = await restoredCanvas.convertToBlob();
    const parts = [png.slice(0, PNG_HEADER_LENGTH), new Uint8Array(manifest.labelChunks), png.slice(PNG_HEADER_LENGTH)];
    respond({ type: "file", id: request.id, file: new Blob(parts, { type: png.type }) });
  } else {
    if (request.source) {
      portrait?.original.close();
      [source, portrait] = [request.source, undefined];
    }
    if (request.id === latestId) await restoreImage(request.id, request.options);
  }
}

/** @returns {Promise<Portrait>} */
async function loadPortrait() {
  const original =
    source instanceof Blob
      ? await createImageBitmap(source).catch(() => {
          throw new Error("This browser cannot read that file. Use a JPEG, PNG, WebP or AVIF image.");
        })
      : source;
  if (original.width * original.height > manifest.maxPixels) {
    throw new Error(`The image exceeds the limit of ${manifest.maxPixels / 1e6} megapixels. Downsample it first.`);
  }
  const context = createContext(original.width, original.height, "white");
  context.drawImage(original, 0, 0);
  const pixels = readPixels(context);
  return { original, pixels, faces: await detectFaces(pixels, manifest.detection) };
}

/** @type {(id: number, options: Options) => Promise<void>} */
async function restoreImage(id, options) {
  const startTime = performance.now();
  portrait ??= await loadPortrait();
  const { original, pixels, faces } = portrait;
  const context = createContext(original.width, original.height);
  context.drawImage(original, 0, 0);
  context.globalCompositeOperation = "source-atop"; // keeps the image's transparency
  const counts = { faceCount: faces.length, restoredCount: 0, photoCount: 0 };
  for (const [index, face] of faces.toReversed().entries()) {
    if (faces.length > 1) {
      const text = `Restoring face ${index + 1} of ${faces.length}`;
      respond({ type: "progress", id, text, fraction: index / faces.length });
      await new Promise((resolve) => setTimeout(resolve)); // lets a newer request arrive
      if (id !== latestId) return;
    }
    const inputs = { pixels, landmarks: getLandmarks(face) };
    let { image, is_photo, logit } = await runGraph("crop", inputs);
    if (is_photo.data[0] && logit) ({ is_photo } = await runGraph("context", { ...inputs, logit }));
    counts.photoCount += is_photo.data[0];
    if (is_photo.data[0] && !options.force) continue;
    await restoreFace(context, image, face, faces, options);
    counts.restoredCount++;
  }
  restoredCanvas = context.canvas;
  const [before, after] = [original, restoredCanvas].map(makePreview);
  const faceX = faces.length ? getCenterX(faces[0]) / original.width : 0.5;
  const result = { before, after, faceX, ...counts, seconds: (performance.now() - startTime) / 1000, backend };
  respond({ type: "result", id, result }, [before, after]);
}

/**
 * @param {OffscreenCanvasRenderingContext2D} context
 * @param {import("onnxruntime-common").Tensor} image the aligned crop of `face`
 * @param {Face} face
 * @param {Face[]} faces
 * @param {Options} options
 */
async function restoreFace(context, image, face, faces, { variant, strength, seed, colors: hexColors }) {
  const colors = [0, 1, 2].flatMap((index) => parseColor(hexColors[index]));
  const inputs = { image, colors, strength: [strength], seed: BigInt(seed) };
  const generated = await runGraph(hexColors.some(Boolean) ? "generate_colors" : `generate_${variant}`, inputs);
  const { width, height } = context.canvas;
  const landmarks = getLandmarks(face);
  const neighbors = faces.filter((other) => other !== face).sort((a, b) => getDistance(a, face) - getDistance(b, face));
  // The graph takes a fixed number of neighbors, so the missing ones lie far outside the image.
  const neighbor_landmarks = Array.from({ length: manifest.neighborCount }, (_, index) => [
    ...(neighbors[index] ? getLandmarks(neighbors[index]) : landmarks.map((value) => value + 10 * (width + height))),
  ]).flat();
  const geometry = { landmarks, neighbor_landmarks, image_size: [width, height] };
  const { layer, corners } = await runGraph(`blend_${variant}`, { ...inputs, ...generated, ...geometry });
  const [x0, y0, x1, y1] = corners.data;
  const bitmap = await createImageBitmap(convertToImageData(layer));
  context.drawImage(bitmap, x0, y0, x1 - x0, y1 - y0);
  bitmap.close();
}

/** @param {string | null | undefined} color "#rrggbb". The result is negative if it is unset. */
function parseColor(color) {
  return [1, 3, 5].map((start) => (color ? Number.parseInt(color.slice(start, start + 2), 16) / 255 : -1));
}

/** @param {ImageBitmap | OffscreenCanvas} image */
function makePreview(image) {
  const scale = Math.min(1, MAX_PREVIEW_SIZE / Math.max(image.width, image.height));
  const context = createContext(Math.ceil(scale * image.width), Math.ceil(scale * image.height));
  context.drawImage(image, 0, 0, context.canvas.width, context.canvas.height);
  return context.canvas.transferToImageBitmap();
}
