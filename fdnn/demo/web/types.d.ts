export interface Asset {
  url: string;
  size: number;
}

/** Written by fdnn/export/web.py. */
export interface Manifest {
  runtimes: Record<"wasm" | "webgpu", { module: Asset; binary: Asset }>;
  models: Record<string, Asset>;
  examples: string[];
  /** The constants of fdnn/face/detection.py. */
  detection: {
    MIN_FIRST_LEVEL_SIZE: number;
    LEVEL_RATIO: number;
    MAX_COARSE_LEVEL_SIZE: number;
    LAST_LEVEL_SIZES: number[];
    TILE_SIZE: number;
    TILE_OVERLAP: number;
    MIN_FACE_SIZE: number;
    SCORE_THRESHOLD: number;
    HIGH_SCORE_THRESHOLD: number;
    REFINEMENT_CROP_SIZE: number;
    MIN_CROP_OVERSAMPLING: number;
    NMS_DISTANCE: number;
    PADDING_VALUE: number;
    HAS_VERIFIER: boolean;
    MIN_VERIFIED_SCORE: number;
    MAX_VERIFIED_SCORE: number;
    RETRY_LEVEL_SIZES: number[];
    MIN_RETRY_SCORE: number;
    RETRY_SCORE_THRESHOLD: number;
  };
  neighborCount: number;
  maxPixels: number;
  defaultStrength: number | null;
  acceptsSeed: boolean;
  colorNames: string[];
  labelChunks: number[];
}

/** `geometry` is 7 x 2 values in image pixels: five landmarks, the box's center and the box's size. */
export interface Face {
  score: number;
  geometry: Float32Array;
}

export interface Options {
  variant: "quality" | "fast";
  strength: number;
  seed: number;
  /** "#rrggbb" or null, in the order of `Manifest.colorNames`. */
  colors: (string | null)[];
  force: boolean;
}

/** Without `source`, the worker restores the previous image again. A request cancels the restoration before it. */
export type WorkerRequest =
  | { type: "load"; manifest: Manifest; backend: string | null }
  | { type: "restore"; id: number; source?: Blob | ImageBitmap; options: Options }
  | { type: "encode"; id: number };

export interface Result {
  before: ImageBitmap;
  after: ImageBitmap;
  /** The horizontal position of the largest face, as a fraction of the width. */
  faceX: number;
  faceCount: number;
  restoredCount: number;
  photoCount: number;
  seconds: number;
  backend: string;
}

/** `id` is that of the request, and absent for "load". */
export type WorkerResponse = { id?: number } & (
  | { type: "progress"; text: string; fraction?: number }
  | { type: "ready" }
  | { type: "result"; result: Result }
  | { type: "file"; file: Blob }
  | { type: "error"; text: string }
);
