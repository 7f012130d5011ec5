/** Downloads and caches onnxruntime-web and the graphs, and runs them. fdnn/export/web_graphs.py defines each graph. */

/** @import { InferenceSession, Tensor, TypedTensor } from "onnxruntime-common" */
/** @import { Asset, Manifest } from "./types.d.ts" */
/** @typedef {Tensor | ImageData | Float32Array | number[] | bigint} Input */

// The other graphs are many small operations, which are faster without a GPU.
const GPU_GRAPHS = /^(propose|generate)/;
const PRELOADED_GRAPHS = ["propose", "refine", "crop", "generate_quality", "blend_quality"];

/** @type {typeof import("onnxruntime-common")} */
let ort;
/** @type {Map<string, Uint8Array>} */
const files = new Map();
/** @type {Map<string, InferenceSession>} */
const sessions = new Map();
/** @type {"wasm" | "webgpu"} */
export let backend = "wasm";

/**
 * No request follows this function.
 * @param {Manifest} manifest
 * @param {string | null} requestedBackend "wasm", "webgpu", or null for WebGPU on a hardware adapter
 * @param {(loadedBytes: number, totalBytes: number) => void} reportProgress
 */
export async function loadRuntime(manifest, requestedBackend, reportProgress) {
  const adapter = requestedBackend === "wasm" ? null : await navigator.gpu?.requestAdapter().catch(() => null);
  if (adapter && (requestedBackend === "webgpu" || !adapter.info?.isFallbackAdapter)) backend = "webgpu";
  const runtime = manifest.runtimes[backend];
  const assets = { ...manifest.models, binary: runtime.binary };
  // Storage is unavailable without HTTPS, and in some private windows and frames.
  const cache = await self.caches?.open(`fdnn ${location.pathname}`).catch(() => undefined);
  const urls = Object.values(assets).map(({ url }) => new URL(url, location.href).href);
  for (const request of (await cache?.keys()) ?? []) if (!urls.includes(request.url)) await cache?.delete(request);

  const totalBytes = Object.values(assets).reduce((sum, { size }) => sum + size, 0);
  let loadedBytes = 0;
  const addProgress = (/** @type {number} */ byteCount) => {
    loadedBytes += byteCount;
    reportProgress(loadedBytes, totalBytes);
  };
  await Promise.all(
    Object.entries(assets).map(async ([name, asset]) => files.set(name, await loadAsset(asset, cache, addProgress))),
  );
  ort = await import(`./${runtime.module.url}`);
  ort.env.wasm.wasmBinary = files.get("binary");
  await getSession("resize"); // starts the runtime and its threads
  // These load while the user chooses an image. `runGraph` handles a failure.
  for (const name of PRELOADED_GRAPHS) await getSession(name).catch(console.warn);
}

/**
 * Returns the decompressed content, whose checksum is verified before it enters the cache.
 * @param {Asset} asset
 * @param {Cache | undefined} cache
 * @param {(byteCount: number) => void} addProgress
 */
async function loadAsset({ url, size }, cache, addProgress) {
  const cached = await cache?.match(url);
  const response = cached ?? (await fetch(url));
  if (!response.ok || !response.body) throw new Error(`${url} returned HTTP ${response.status}`);
  const counter = new TransformStream({
    transform(chunk, controller) {
      addProgress(chunk.length);
      controller.enqueue(chunk);
    },
  });
  const content = await new Response(response.body.pipeThrough(counter)).blob();
  if (content.size !== size) throw new Error(`${url} has ${content.size} bytes instead of ${size}`);
  const buffer = await new Response(content.stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
  if (!cached) await cache?.put(url, new Response(content)).catch(console.warn); // the quota may be exceeded
  return new Uint8Array(buffer);
}

/** @param {string} name */
async function getSession(name) {
  const session =
    sessions.get(name) ??
    (await ort.InferenceSession.create(/** @type {Uint8Array} */ (files.get(`${name}.onnx`)), {
      executionProviders: [GPU_GRAPHS.test(name) ? backend : "wasm"],
      externalData: [...files].filter(([path]) => path.endsWith(".bin")).map(([path, data]) => ({ path, data })),
      logSeverityLevel: 3,
    }));
  sessions.set(name, session);
  return session;
}

/**
 * Passes a graph those of `inputs` that it declares. If WebGPU fails, WebAssembly takes over.
 * @param {string} name
 * @param {Record<string, Input>} inputs
 * @returns {Promise<Record<string, TypedTensor<"float32">>>}
 */
export async function runGraph(name, inputs) {
  try {
    const session = await getSession(name);
    const feeds = session.inputMetadata.map((input) => [input.name, convertToTensor(inputs[input.name], input)]);
    return /** @type {never} */ (await session.run(Object.fromEntries(feeds)));
  } catch (error) {
    if (backend === "wasm" || !GPU_GRAPHS.test(name)) throw error;
    console.warn(error);
    backend = "wasm";
    for (const key of sessions.keys()) if (GPU_GRAPHS.test(key)) sessions.delete(key);
    return runGraph(name, inputs);
  }
}

/**
 * @param {Input} value
 * @param {InferenceSession.ValueMetadata} input
 */
function convertToTensor(value, input) {
  if (typeof value === "object" && "dims" in value) return value;
  if (value instanceof ImageData) return new ort.Tensor("uint8", value.data, [value.height, value.width, 4]);
  if (typeof value === "bigint") return new ort.Tensor("int64", [value]);
  const shape = input.isTensor && input.shape.length > 1 ? input.shape.map(Number) : [value.length];
  return new ort.Tensor("float32", Float32Array.from(value), shape);
}

/** @param {Tensor} tensor 1 x H x W x 4 uint8 */
export function convertToImageData({ data, dims }) {
  return new ImageData(new Uint8ClampedArray(/** @type {Uint8Array} */ (data)), dims[2], dims[1]);
}
