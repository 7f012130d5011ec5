/**
 * Returns the context of a new canvas in main memory, filled with `color`.
 * @param {number} width
 * @param {number} height
 */
export function createContext(width, height, color = "transparent") {
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  if (!context) throw new Error(`This browser cannot hold an image of ${width} x ${height} pixels. Downsample it.`);
  context.fillStyle = color;
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  return context;
}

/** @param {OffscreenCanvasRenderingContext2D} context */
export function readPixels(context) {
  return context.getImageData(0, 0, context.canvas.width, context.canvas.height);
}
