/** The loops of fdnn/face/detection.py, over levels, tiles, rotations and proposals. Graphs do the arithmetic. */

import { createContext, readPixels } from "./canvas.js";
import { convertToImageData, runGraph } from "./runtime.js";

/** @import { Face, Manifest } from "./types.d.ts" */
/** @typedef {Manifest["detection"]} Constants */

const SIZE_MULTIPLE = 32; // of the detector's input
const CENTER_INDEX = 10;
const SIZE_INDEX = 12;
const GEOMETRY_LENGTH = 14;

/** @param {Face} face */
export const getLandmarks = ({ geometry }) => geometry.subarray(0, CENTER_INDEX);
/** @param {Face} face */
export const getCenterX = ({ geometry }) => geometry[CENTER_INDEX];
/** @param {Face} face */
const getSize = ({ geometry }) => (geometry[SIZE_INDEX] + geometry[SIZE_INDEX + 1]) / 2;
/** @param {ImageData} image */
const getLongerSide = ({ width, height }) => Math.max(width, height);
/** @param {number} value as in Python */
const roundHalfToEven = (value) => (value % 2 === 0.5 ? Math.floor(value) : Math.round(value));
/** @param {Face[]} faces sorted by descending score */
const getBestScore = (faces) => faces.at(0)?.score ?? 0;

/** @type {(first: Face, second: Face) => number} */
export const getDistance = ({ geometry: a }, { geometry: b }) =>
  Math.hypot(a[CENTER_INDEX] - b[CENTER_INDEX], a[CENTER_INDEX + 1] - b[CENTER_INDEX + 1]);

/**
 * Returns every face once, largest first.
 * @param {ImageData} image
 * @param {Constants} constants
 */
export async function detectFaces(image, constants) {
  const pyramid = await buildPyramid(image, listLevelSizes(image, constants));
  const minScore = constants.HAS_VERIFIER ? constants.MIN_VERIFIED_SCORE : constants.SCORE_THRESHOLD;
  let faces = await findCandidates(pyramid, 0, minScore, constants);
  if (getBestScore(faces) < constants.HIGH_SCORE_THRESHOLD) {
    const coarse = pyramid.filter(
      (level) => level === image || getLongerSide(level) <= constants.MAX_COARSE_LEVEL_SIZE,
    );
    const scores = [];
    for (const turns of [1, 2, 3]) {
      scores.push(getBestScore(await findCandidates(coarse, turns, constants.SCORE_THRESHOLD, constants)));
    }
    if (Math.max(...scores) >= constants.HIGH_SCORE_THRESHOLD) {
      faces = await findCandidates(pyramid, 1 + scores.indexOf(Math.max(...scores)), minScore, constants);
    }
  }
  if (constants.HAS_VERIFIER) {
    await verifyCandidates(pyramid, faces, minScore, constants);
    if (getBestScore(faces) < constants.SCORE_THRESHOLD) {
      const retryPyramid = await buildPyramid(image, constants.RETRY_LEVEL_SIZES);
      faces = await findCandidates(retryPyramid, 0, constants.MIN_RETRY_SCORE, constants);
      await verifyCandidates(retryPyramid, faces, constants.MIN_RETRY_SCORE, constants);
      faces = faces.filter(({ score }) => score >= constants.RETRY_SCORE_THRESHOLD);
    }
  }
  if (!faces.length) return faces;
  const { is_selected } = await runGraph("select", {
    scores: faces.map(({ score }) => score),
    sizes: faces.map(getSize),
  });
  return faces.filter((_, index) => is_selected.data[index]).sort((a, b) => getSize(b) - getSize(a));
}

/**
 * @param {ImageData} image
 * @param {Constants} constants
 */
function listLevelSizes(image, { MIN_FIRST_LEVEL_SIZE, LEVEL_RATIO, MAX_COARSE_LEVEL_SIZE, LAST_LEVEL_SIZES }) {
  const sizes = [Math.max(MIN_FIRST_LEVEL_SIZE, Math.floor(getLongerSide(image) / 2))];
  while (Math.min(...sizes) > MAX_COARSE_LEVEL_SIZE) {
    sizes.push(Math.floor(Math.min(...sizes) / LEVEL_RATIO));
  }
  return [...sizes, ...LAST_LEVEL_SIZES];
}

/**
 * Returns `image`, followed by the levels at which proposals are generated.
 * @param {ImageData} image
 * @param {number[]} levelSizes longer sides, in descending order
 */
async function buildPyramid(image, levelSizes) {
  const longerSide = getLongerSide(image);
  const pyramid = [image];
  for (const levelSize of new Set(levelSizes.map((size) => Math.min(size, longerSide)))) {
    const size = [image.width, image.height].map((side) =>
      Math.max(1, roundHalfToEven((side * levelSize) / longerSide)),
    );
    pyramid.push(convertToImageData((await runGraph("resize", { pixels: pyramid[pyramid.length - 1], size })).resized));
  }
  return pyramid;
}

/**
 * Returns the refined faces of the rotated image, by descending score, in unrotated pixels.
 * @param {ImageData[]} pyramid
 * @param {number} quarterTurns
 * @param {number} minScore
 * @param {Constants} constants
 */
async function findCandidates(pyramid, quarterTurns, minScore, constants) {
  const [image, ...levels] = pyramid;
  const proposals = [];
  for (const level of levels) {
    const bitmap = await createImageBitmap(level);
    for (const { pixels, transform } of splitIntoTiles(bitmap, quarterTurns, constants)) {
      const { scores, faces } = await runGraph("propose", { pixels });
      const toImage = new DOMMatrix()
        .scale(image.width / level.width, image.height / level.height)
        .multiply(transform.inverse());
      for (const [index, score] of scores.data.entries()) {
        if (score < minScore ** 2) continue; // the final score is a geometric mean of two
        const geometry = faces.data.slice(index * GEOMETRY_LENGTH, (index + 1) * GEOMETRY_LENGTH);
        transformGeometry(geometry, toImage, getLongerSide(image) / getLongerSide(level));
        if (getSize({ score, geometry }) >= constants.MIN_FACE_SIZE) proposals.push({ score, geometry });
      }
    }
    bitmap.close();
  }
  if (!proposals.length) return proposals;
  const distinct = suppressOverlaps(proposals, constants);
  const { max_scores } = await runGraph("bound", {
    scores: distinct.map(({ score }) => score),
    sizes: distinct.map(getSize),
    image_size: [image.width, image.height],
  });
  const refined = [];
  for (const proposal of distinct.filter((_, index) => max_scores.data[index] >= minScore)) {
    const face = await runOnUprightCrop("refine", pyramid, proposal, constants);
    refined.push({ score: face.refined_score.data[0], geometry: face.refined_face.data });
  }
  return suppressOverlaps(refined, constants);
}

/**
 * Rescores the faces whose score is from `minScore` to `MAX_VERIFIED_SCORE`, and sorts `faces` by descending score.
 * @param {ImageData[]} pyramid
 * @param {Face[]} faces
 * @param {number} minScore
 * @param {Constants} constants
 */
async function verifyCandidates(pyramid, faces, minScore, constants) {
  for (const face of faces.filter(({ score }) => score >= minScore && score < constants.MAX_VERIFIED_SCORE)) {
    face.score = (await runOnUprightCrop("verify", pyramid, face, constants)).verified_score.data[0];
  }
  faces.sort((a, b) => b.score - a.score);
}

/**
 * Runs a graph that crops `face`, from the smallest level that has enough resolution.
 * @param {"refine" | "verify"} name
 * @param {ImageData[]} pyramid
 * @param {Face} face
 * @param {Constants} constants
 */
async function runOnUprightCrop(name, pyramid, face, { MIN_CROP_OVERSAMPLING, REFINEMENT_CROP_SIZE }) {
  const [image] = pyramid;
  const { matrix } = await runGraph("locate", { face: face.geometry });
  const cropSide = Math.hypot(matrix.data[0], matrix.data[3]);
  const minWidth = (MIN_CROP_OVERSAMPLING * REFINEMENT_CROP_SIZE * image.width) / cropSide;
  const pixels = pyramid.findLast(({ width }) => width >= minWidth) ?? image;
  return runGraph(name, { pixels, matrix, image_size: [image.width, image.height], score: [face.score] });
}

/**
 * Rotates `level` counterclockwise and pads it. Yields overlapping tiles, each with the transform from `level` to it.
 * @param {ImageBitmap} level
 * @param {number} quarterTurns
 * @param {Constants} constants
 */
function* splitIntoTiles(level, quarterTurns, { TILE_SIZE, TILE_OVERLAP, PADDING_VALUE }) {
  const color = `rgb(${PADDING_VALUE} ${PADDING_VALUE} ${PADDING_VALUE})`;
  const size = quarterTurns % 2 ? [level.height, level.width] : [level.width, level.height];
  const [width, height] = size.map((side) => Math.ceil(side / SIZE_MULTIPLE) * SIZE_MULTIPLE);
  const [centerX, centerY] = [width, height].map((side, axis) => Math.floor((side - size[axis]) / 2) + size[axis] / 2);
  for (let x = 0; x < Math.max(1, width - TILE_OVERLAP); x += TILE_SIZE - TILE_OVERLAP) {
    for (let y = 0; y < Math.max(1, height - TILE_OVERLAP); y += TILE_SIZE - TILE_OVERLAP) {
      const context = createContext(Math.min(TILE_SIZE, width - x), Math.min(TILE_SIZE, height - y), color);
      const transform = new DOMMatrix()
        .translate(centerX - x, centerY - y)
        .rotate(-90 * quarterTurns)
        .translate(-level.width / 2, -level.height / 2);
      context.imageSmoothingEnabled = false;
      context.setTransform(transform);
      context.drawImage(level, 0, 0);
      yield { pixels: readPixels(context), transform };
    }
  }
}

/** @type {(geometry: Float32Array, transform: DOMMatrix, scale: number) => void} */
function transformGeometry(geometry, transform, scale) {
  for (let index = 0; index < SIZE_INDEX; index += 2) {
    const { x, y } = transform.transformPoint({ x: geometry[index], y: geometry[index + 1] });
    geometry.set([x, y], index);
  }
  geometry.set([scale * geometry[SIZE_INDEX], scale * geometry[SIZE_INDEX + 1]], SIZE_INDEX);
}

/** @type {(faces: Face[], constants: Constants) => Face[]} */
function suppressOverlaps(faces, { NMS_DISTANCE }) {
  /** @type {Face[]} */
  const kept = [];
  for (const face of faces.toSorted((a, b) => b.score - a.score)) {
    if (kept.every((other) => getDistance(face, other) > NMS_DISTANCE * Math.max(getSize(face), getSize(other)))) {
      kept.push(face);
    }
  }
  return kept;
}
