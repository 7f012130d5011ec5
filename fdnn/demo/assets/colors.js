// The color options: a row of swatches for each. Gradio runs this file as it does viewer.js.
const PALETTES = {
  skin_color: ["Skin", { pale: "#f0c8b0", light: "#d9a382", tan: "#b97f59", brown: "#8d5a3b", dark: "#573626" }],
  hair_color: ["Hair", { gray: "#b5b2ad", blond: "#c19a5b", red: "#9a4a24", brown: "#4d3221", black: "#1a1614" }],
  eye_color: ["Eyes", { gray: "#7b858a", blue: "#52759b", green: "#5a7349", hazel: "#7a6035", brown: "#42291a" }],
};
const STYLE = `
  div { display: flex; align-items: center; gap: 5px; height: 42px }
  b { flex: 1; font-weight: 600 }
  button, input {
    box-sizing: border-box; flex: none; width: 32px; height: 32px; padding: 0; cursor: pointer;
    border: 1px solid var(--border-color-primary); border-radius: 16px; background: none; color: inherit; font: inherit;
  }
  button[value=""] { width: 52px }
  input { background: conic-gradient(red, yellow, lime, cyan, blue, magenta, red) }
  input::-webkit-color-swatch { opacity: 0 }
  input::-moz-color-swatch { opacity: 0 }
  [aria-current=true] { box-shadow: 0 0 0 2px var(--body-background-fill), 0 0 0 4px var(--primary-500) }
`;

const rows = Object.entries(PALETTES).map(([option, [label, palette]]) => {
  const swatches = Object.entries(palette).map(
    ([name, color]) => `<button value="${color}" aria-label="${name}" title="${name}" style="background: ${color}"></button>`,
  );
  return `<div id="${option}" role="group" aria-label="${label} color"><b>${label}</b>
    <button value="" aria-current="true" title="Estimated from the portrait">Auto</button>${swatches.join("")}
    <input type="color" value="${palette.brown}" aria-label="Another color" title="Another color"></div>`;
});
const root = element.attachShadow({ mode: "open" });
root.innerHTML = `<style>${STYLE}</style>${rows.join("")}`;

function markChoice(target) {
  for (const choice of target.parentElement.children) choice.ariaCurrent = choice === target;
}

function selectColor({ target }) {
  markChoice(target);
  props.value = { ...props.value, [target.parentElement.id]: target.value || null };
  trigger("input");
}

// Colors apply to one image.
watch("image_id", () => {
  if (props.image_id === props.value.imageId) return;
  props.value = { imageId: props.image_id };
  root.querySelectorAll('button[value=""]').forEach(markChoice);
});
for (const button of root.querySelectorAll("button")) button.onclick = selectColor;
for (const input of root.querySelectorAll("input")) input.onchange = selectColor;
