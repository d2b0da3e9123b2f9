"use strict";
// What both pages share: making elements, the kinds' colours, and axes.

const DATA = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const fixed = (value, digits) => (Number.isFinite(value) ? value.toFixed(digits) : "–");
const percent = (value, digits = 0) =>
  Number.isFinite(value) ? `${fixed(100 * value, digits)}%` : "–";

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children); // a string becomes text, never markup
  return element;
}
const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS(document.querySelector("svg").namespaceURI, tag), attributes, children);

// Colours repeat with another line style once they run out.
function styleOf(kind) {
  const lap = Math.floor(kind / DATA.colours.length) % 4;
  const border = ["solid", "dashed", "dotted", "double"][lap];
  const dashes = ["none", "6 3", "1 3", "8 3 1 3"][lap];
  const colour = DATA.colours[kind % DATA.colours.length];
  return `--colour:${colour};--dash:${border};stroke-dasharray:${dashes}`;
}
const swatch = (kind) => html("i", { class: "swatch", style: styleOf(kind) });

function ticks([low, high], most, finest = 0) {
  const power = 10 ** Math.floor(Math.log10((high - low) / most));
  const steps = [1, 2, 5, 10].map((multiple) => multiple * power);
  const step = Math.max(finest, steps.find((size) => (high - low) / size <= most));
  const found = [];
  for (let i = Math.ceil(low / step - 1e-9); i * step <= high + 1e-9; i++) found.push(i * step + 0);
  return found;
}

// Clears an <svg> and draws its axes. Each axis is {range, ticks, label(tick), title}.
class Chart {
  constructor(element, across, up) {
    const box = element.getBoundingClientRect();
    this.element = element;
    this.across = across.range;
    this.up = up.range;
    this.left = 52;
    this.right = Math.max(this.left + 1, box.width - 16);
    this.top = 8;
    this.bottom = box.height - (across.title ? 36 : across.ticks.length ? 18 : 8);
    element.replaceChildren();
    for (const tick of up.ticks) {
      const y = this.y(tick);
      this.add("line", { class: "grid", x1: this.left, x2: this.right, y1: y, y2: y });
      this.add("text", { x: this.left - 5, y: y + 4, "text-anchor": "end" }, up.label(tick));
    }
    const centred = (x, y, text, more) => this.add("text", { x, y, "text-anchor": "middle", ...more }, text);
    for (const tick of across.ticks) centred(this.x(tick), this.bottom + 14, across.label(tick));
    if (across.title) centred((this.left + this.right) / 2, box.height - 4, across.title);
    centred(-(this.top + this.bottom) / 2, 11, up.title, { transform: "rotate(-90)" });
  }

  x(value) {
    const [low, high] = this.across;
    return this.left + ((value - low) / (high - low)) * (this.right - this.left);
  }

  y(value) {
    const [low, high] = this.up;
    return this.bottom - ((value - low) / (high - low)) * (this.bottom - this.top);
  }

  valueAt(event) {
    const [low, high] = this.across;
    const x = event.clientX - this.element.getBoundingClientRect().left;
    return clamp(low + ((x - this.left) / (this.right - this.left)) * (high - low), low, high);
  }

  add(tag, attributes, ...children) {
    return this.element.appendChild(svg(tag, attributes, ...children));
  }

  // A point without a finite height leaves a gap.
  line(points, attributes) {
    const placed = points.map(([x, y]) => [this.x(x), Number.isFinite(y) ? this.y(y) : NaN]);
    return this.add("path", { d: pathThrough(placed), ...attributes });
  }

  upright(value, attributes) {
    const x = this.x(value);
    return this.add("line", { x1: x, x2: x, y1: this.top, y2: this.bottom, ...attributes });
  }
}

function pathThrough(points) {
  let path = "";
  let joined = false;
  for (const [x, y] of points) {
    const finite = Number.isFinite(x + y);
    if (finite) path += `${joined ? "L" : "M"}${x.toFixed(1)} ${y.toFixed(1)}`;
    joined = finite;
  }
  return path;
}
