// The Restore tab's viewer: a before/after slider, a face editor and downloads. Gradio runs this file as the body of a
// function with `element`, `props`, `trigger` and `watch`. `props.result` comes from results.py, and `props.value`
// goes to `parse_edits`. The shadow tree is not affected when Gradio renders the component again.
const root = element.attachShadow({ mode: "open" });
root.innerHTML = props.markup;
const getElement = (id) => root.getElementById(id);
const ZOOM_STEP = 2;
const MAX_ZOOM = 16;
const MIN_EYE_DISTANCE = 2; // in pixels of the image
const EXPIRED_MESSAGE = "This result has expired: images are deleted after a few minutes. Press New to add it again.";

let result = null;
let history = []; // the edits of this image, with the current ones last
let viewIndex = 0;
let isEditing = false;
let pendingEyes = null; // the points of the face that is being added, if any
let zoom = 1;
let error = "";
let latestResponse = null;

const getEdits = () => history.at(-1);
const getFileUrl = (path) => `${window.gradio_config.root}/gradio_api/file=${encodeURI(path)}`;
const toPercent = (value, axis) => `${(100 * value) / result.size[axis]}%`;

function createElement(tagName, properties, ...children) {
  const node = Object.assign(document.createElement(tagName), properties);
  node.append(...children);
  return node;
}

function submitEdits() {
  props.value = getEdits();
  trigger("input");
}

function changeEdits(changes) {
  history.push({ ...getEdits(), ...changes });
  submitEdits();
}

function getEditorMessage() {
  if (pendingEyes?.length) return "Now tap the other eye.";
  if (pendingEyes) return `${result.faces.length ? "" : "No face found. "}Tap one eye of the face to add.`;
  return result.faces.length ? "Tap a face to turn it off or on." : "";
}

function render() {
  const hasNoFace = result?.faces.length === 0 && !getEdits().eyes.length;
  const message = isEditing ? getEditorMessage() : result?.message;
  getElement("text").textContent = error || message || (hasNoFace ? "No face found. Add one under Edit faces." : "");
  getElement("message").role = error || (hasNoFace && !pendingEyes?.length) ? "alert" : "status";
  getElement("force").hidden = isEditing || !result?.faces.some((face) => face.status === "photo");
  if (!result) {
    delete element.dataset.mode;
    return;
  }
  element.dataset.mode = isEditing ? "edit" : "compare";
  const view = result.views[viewIndex];
  for (const index of result.views.keys()) {
    getElement("tabs").children[index].ariaPressed = !isEditing && index === viewIndex;
    getElement("views").children[index].hidden = index !== viewIndex;
  }
  getElement("slider").style.setProperty("--ratio", view.size[0] / view.size[1]);
  getElement("size").textContent = `full size, ${result.size.join("×")}`;
  getElement("share").hidden = !view.comparison;
  getElement("save-face").hidden = !view.face;
  getElement("edit").ariaPressed = isEditing;
  if (isEditing) renderEditor();
}

function renderEditor() {
  const { disabled, eyes } = getEdits();
  const boxes = result.faces.map(({ index, box: [x0, y0, x1, y1], status }, position) => {
    const isOn = !disabled.includes(index);
    const suffix = isOn ? ({ photo: " photo", skipped: " skipped" }[status] ?? "") : " off";
    const toggle = () => changeEdits({ disabled: isOn ? [...disabled, index] : disabled.filter((i) => i !== index) });
    const properties = { ariaLabel: `Restore face ${position + 1}`, ariaPressed: isOn, onclick: handleAction(toggle) };
    const button = createElement("button", properties, createElement("span", {}, position + 1 + suffix));
    const size = { width: toPercent(x1 - x0, 0), height: toPercent(y1 - y0, 1) };
    Object.assign(button.style, { left: toPercent(x0, 0), top: toPercent(y0, 1), ...size });
    return button;
  });
  const markers = [...eyes.flat(), ...(pendingEyes ?? [])].map(([x, y]) =>
    createElement("i", { style: `left: ${toPercent(x, 0)}; top: ${toPercent(y, 1)}` }),
  );
  const focusedIndex = [...getElement("overlay").children].indexOf(root.activeElement);
  getElement("overlay").replaceChildren(...boxes, ...markers);
  boxes[focusedIndex]?.focus({ preventScroll: true });
  getElement("canvas").style.cssText = `--ratio: ${result.size[0] / result.size[1]}; --zoom: ${zoom}`;
  getElement("canvas").classList.toggle("adding", Boolean(pendingEyes));
  getElement("add").ariaPressed = Boolean(pendingEyes);
  getElement("undo").disabled = history.length === 1 && !pendingEyes?.length;
  getElement("zoom-out").disabled = zoom === 1;
  getElement("zoom-in").disabled = zoom === MAX_ZOOM;
}

/** Returns an event listener that clears the error, runs `action` and renders. */
function handleAction(action) {
  return async (event) => {
    error = "";
    await action(event);
    render();
  };
}

function setSplit(fraction) {
  getElement("split").value = fraction;
  getElement("slider").style.setProperty("--split", Math.min(Math.max(fraction, 0), 1));
}

function selectView(index) {
  [viewIndex, isEditing, pendingEyes] = [index, false, null];
  setSplit(result.views[index].split ?? 0.5);
}

function multiplyZoom(factor) {
  const scroller = getElement("scroller");
  const { clientWidth, clientHeight, scrollLeft, scrollTop, scrollWidth, scrollHeight } = scroller;
  zoom *= factor;
  renderEditor();
  scroller.scrollTo(
    ((scrollLeft + clientWidth / 2) / scrollWidth) * scroller.scrollWidth - clientWidth / 2,
    ((scrollTop + clientHeight / 2) / scrollHeight) * scroller.scrollHeight - clientHeight / 2,
  );
}

function addEye(event) {
  if (!pendingEyes) return;
  const { left, top, width, height } = getElement("canvas").getBoundingClientRect();
  const fractions = [(event.clientX - left) / width, (event.clientY - top) / height];
  const point = fractions.map((fraction, axis) => Math.min(Math.max(fraction, 0), 1) * result.size[axis]);
  if (!pendingEyes.length) {
    pendingEyes = [point];
    return;
  }
  const [first] = pendingEyes;
  const [dx, dy] = [point[0] - first[0], point[1] - first[1]];
  if (Math.hypot(dx, dy) < MIN_EYE_DISTANCE) return;
  // The face is upright, unless it lies on its side: then the order of the taps tells which way is up.
  const pair = dx < -Math.abs(dy) ? [point, first] : [first, point];
  pendingEyes = null;
  changeEdits({ eyes: [...getEdits().eyes, pair] });
}

function undoEdit() {
  if (pendingEyes?.length) {
    pendingEyes = [];
  } else {
    history.pop();
    submitEdits();
  }
}

/** Fetches the file before saving it, since a link to an expired file would fail without a message. */
async function saveFile(path, name, { canShare = false } = {}) {
  const response = await fetch(getFileUrl(path), { cache: "no-store" }).catch(() => null);
  if (!response?.ok) {
    error = response ? EXPIRED_MESSAGE : "The download failed. Check the connection, and try again.";
    return;
  }
  const blob = await response.blob();
  const files = [new File([blob], name, { type: blob.type })];
  if (canShare && navigator.canShare?.({ files })) {
    const failure = await navigator.share({ files }).catch((reason) => reason);
    if (!failure || failure.name === "AbortError") return;
  }
  const href = URL.createObjectURL(blob);
  createElement("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function clearResult() {
  [result, isEditing] = [null, false];
  props.value = {};
}

async function showResult(next) {
  const createImage = (path, properties) => createElement("img", { src: getFileUrl(path), ...properties });
  const views = next.views.map(({ before, after, label }) => [
    createImage(before, { alt: `${label}, before` }),
    createImage(after, { alt: `${label}, after`, className: "after" }),
  ]);
  await Promise.allSettled(views.flat().map((image) => image.decode())); // the previous result stays until then
  if (next !== latestResponse) return;
  const isNewImage = next.imageId !== result?.imageId;
  const label = result?.views[viewIndex].label;
  [result, error] = [next, ""];
  viewIndex = next.views.findIndex((view) => view.label === label);
  if (isNewImage) {
    history = [{ imageId: next.imageId, disabled: [], eyes: [], force: false }];
    props.value = getEdits();
    selectView(0);
    zoom = 1;
    if (!next.faces.length) [isEditing, pendingEyes] = [true, []];
  }
  viewIndex = Math.max(viewIndex, 0);
  const tabs = next.views.map(({ label, after }, index) => {
    const properties = { ariaLabel: label, title: label, onclick: handleAction(() => selectView(index)) };
    return createElement("button", properties, createImage(after, { alt: "" }));
  });
  getElement("tabs").replaceChildren(...tabs);
  getElement("views").replaceChildren(...views.map((images) => createElement("div", {}, ...images)));
  if (isNewImage) getElement("source").src = getFileUrl(next.editor);
  render();
  if (isNewImage && element.getBoundingClientRect().top < 0) element.scrollIntoView();
}

watch("result", () => {
  const response = (latestResponse = props.result);
  if (response.views?.length) return showResult(response);
  if (response.views) clearResult();
  if (response.error) error = response.error;
  if (response.error && !result) trigger("clear"); // the portrait is unusable. The next response keeps the error
  render();
});

const actions = {
  edit: () => (isEditing ? selectView(viewIndex) : (isEditing = true)),
  done: () => selectView(0),
  new: () => {
    latestResponse = null;
    clearResult();
    trigger("clear");
  },
  force: () => changeEdits({ force: true }),
  add: () => (pendingEyes = pendingEyes ? null : []),
  canvas: addEye,
  undo: undoEdit,
  "zoom-in": () => multiplyZoom(ZOOM_STEP),
  "zoom-out": () => multiplyZoom(1 / ZOOM_STEP),
  download: () => saveFile(result.download, "restored.png"),
  "save-face": () => saveFile(result.views[viewIndex].face, "face.png"),
  share: () => saveFile(result.views[viewIndex].comparison, "before-after.jpg", { canShare: true }),
};
for (const [id, action] of Object.entries(actions)) getElement(id).onclick = handleAction(action);

getElement("source").onerror = handleAction(() => (error = EXPIRED_MESSAGE));
getElement("split").oninput = (event) => setSplit(event.target.valueAsNumber);
getElement("slider").onpointerdown = getElement("slider").onpointermove = (event) => {
  if (!event.buttons) return;
  const { left, width } = event.currentTarget.getBoundingClientRect();
  event.currentTarget.setPointerCapture(event.pointerId);
  setSplit((event.clientX - left) / width);
};
