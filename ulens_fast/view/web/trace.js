// The trace page: text, charts and path, all following one token.

function unpack(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return new Float32Array(bytes.buffer);
}

// The mean of the finite values among the `width` around each. A NaN stays a gap.
function smoothed(values, width) {
  const sums = new Float64Array(values.length + 1);
  const counts = new Int32Array(values.length + 1);
  values.forEach((value, i) => {
    const finite = Number.isFinite(value);
    sums[i + 1] = sums[i] + (finite ? value : 0);
    counts[i + 1] = counts[i] + finite;
  });
  return values.map((value, i) => {
    const first = i - Math.floor(width / 2);
    const [low, high] = [Math.max(0, first), Math.min(values.length, first + width)];
    return Number.isFinite(value) ? (sums[high] - sums[low]) / (counts[high] - counts[low]) : NaN;
  });
}

// Where tokens outnumber the pixels, each pixel keeps its lowest and its highest.
function outline(values, [first, last], pixels) {
  const stride = Math.ceil((last - first + 1) / pixels);
  const points = [];
  for (let start = first; start <= last; start += stride) {
    let [low, high] = [start, start];
    for (let i = start + 1; i < start + stride && i <= last; i++) {
      if (values[i] < values[low] || Number.isNaN(values[low])) low = i;
      if (values[i] > values[high] || Number.isNaN(values[high])) high = i;
    }
    for (const i of new Set([Math.min(low, high), Math.max(low, high)])) points.push([i, values[i]]);
  }
  return points;
}

const LISTED_KINDS = 12; // in the tooltip; of more, the largest
const STRONGEST = 0.65; // the tint under which text is still easy to read
const simplex = new Simplex(byId("simplex"));
let trace, space, tokens, range, charts, alone, dragged;

function openTrace(number) {
  const saved = DATA.traces[number];
  trace = { ...saved, shade: unpack(saved.shade), entropy: unpack(saved.entropy), logprob: unpack(saved.logprob) };
  range = [0, trace.texts.length - 1];
  byId("title").textContent = trace.title;
  byId("headline").textContent = `${trace.headline} ${trace.kind}`.trim();
  byId("headline").classList.toggle("alarming", trace.alarming);
  byId("readings").open = trace.kind !== "";
  byId("standing").textContent = trace.standing;
  byId("score").textContent = trace.score;
  byId("warnings").textContent = trace.warnings.join(" ");
  byId("where").textContent = trace.where;
  byId("smoothing").max = clamp(Math.round(trace.texts.length / 20), 100, 2000);
  byId("space").replaceChildren(...trace.spaces.map(({ label }) => html("option", {}, label)));
  byId("space").parentElement.hidden = trace.spaces.length < 2;
  tokens?.close();
  tokens = null;
  openSpace(0);
  tokens = new Tokens(byId("text"), trace, dress);
}

function openSpace(number) {
  const saved = trace.spaces[number];
  const [shares, alignment] = [saved.shares.map(unpack), saved.alignment.map(unpack)];
  // One direction has no shares to speak of, so its alignment stands in.
  const single = shares.length === 1;
  space = { ...saved, shares, alignment, single, cone: unpack(saved.cone), drawn: single ? alignment : shares };
  const named = (kind) => [swatch(kind), html("bdi", {}, space.names[kind])];
  const buttons = space.names.map((_, kind) => html("button", {}, ...named(kind)));
  buttons.forEach((button, kind) => (button.onclick = () => shadeBy(kind === alone && !single ? null : kind)));
  byId("legend").replaceChildren(...buttons);
  byId("overall").replaceChildren(
    ...space.overall.flatMap((share, kind) => [
      html("span", {}, ...named(kind)),
      html("span", {}, percent(share)),
      html("span", { class: "bar", style: `${styleOf(kind)};width:${100 * (share ?? 0)}%` }),
    ]),
  );
  byId("shape").textContent = Simplex.caption(shares.length);
  byId("kinds").hidden = single;
  shadeBy(single ? 0 : null);
  listDoubtful();
  draw();
}

function listDoubtful() {
  const rows = trace.doubtful.map(({ label, token }) => {
    const row = html("button", {}, html("b", {}, "Check"), html("bdi", {}, label));
    row.onclick = () => tokens.focus(token, "center");
    return row;
  });
  byId("doubtful").replaceChildren(...rows);
}

function shadeBy(kind) {
  alone = kind;
  [...byId("legend").children].forEach((button, i) => button.setAttribute("aria-pressed", i === kind));
  if (kind !== null) space.extent = extent([space.drawn[kind]], Infinity, -Infinity);
  tokens?.redress();
}

function extent(series, low, high) {
  for (const values of series) {
    for (const value of values) {
      if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
  }
  return [low, high];
}

function leadingKind(index) {
  const shares = space.shares.map((series) => series[index]);
  return shares.indexOf(Math.max(...shares)); // -1 for NaN
}

const showsKinds = () => byId("readings").open;

function byDoubt(index) {
  const hue = showsKinds() && leadingKind(index) >= 0 ? styleOf(leadingKind(index)) : "--colour:var(--alarm)";
  return `${hue};--amount:${percent(STRONGEST * trace.shade[index])}`;
}

function dress(index) {
  if (alone === null || !showsKinds()) return byDoubt(index);
  if (leadingKind(index) < 0) return "";
  const [low, high] = space.extent;
  const amount = (space.drawn[alone][index] - low) / (high - low || 1);
  return `${styleOf(alone)};--amount:${percent(STRONGEST * amount)}`;
}

function draw() {
  const width = Number(byId("smoothing").value);
  byId("width").textContent = width === 1 ? "none" : `${width} tokens`;
  byId("whole").hidden = range[1] - range[0] === trace.texts.length - 1;
  const shares = space.drawn.map((series) => smoothed(series, width));
  charts = [
    drawChart(byId("shares"), shares, space.single ? "alignment" : "share", false),
    drawChart(byId("entropy"), [smoothed(trace.entropy, width)], "entropy", true),
  ];
  simplex.draw(space, shares, range);
  follow(null);
}

function drawChart(element, series, title, lowest) {
  const pixels = Math.max(50, element.getBoundingClientRect().width - 68);
  const lines = series.map((values) => outline(values, range, pixels));
  const heights = extent(lines.map((points) => points.map(([, y]) => y)), 0, 0.01);
  const span = [range[0], Math.max(range[1], range[0] + 1)];
  const chart = new Chart(
    element,
    { range: span, ticks: lowest ? ticks(span, pixels / 70, 1) : [], label: (i) => i.toLocaleString("en") },
    { range: heights, ticks: ticks(heights, lowest ? 3 : 4), label: (y) => `${+y.toFixed(3)}`, title },
  );
  const opacity = range[1] - range[0] > pixels ? 0.55 : 1; // crowded lines would hide each other
  lines.forEach((points, kind) => chart.line(points, { class: "series", opacity, style: lowest ? "" : styleOf(kind) }));
  const marker = trace.thinking - 1;
  if (range[0] <= marker && marker <= range[1]) {
    chart.upright(marker, { class: "guide marker" });
    const late = marker > (range[0] + range[1]) / 2;
    const place = { x: chart.x(marker) + (late ? -5 : 5), y: 14, "text-anchor": late ? "end" : "start" };
    if (lowest) chart.add("text", place, "end of thinking: readout");
  }
  chart.cursor = chart.upright(range[0], { class: "cursor" });
  chart.selection = chart.add("rect", { y: chart.top, height: Math.max(0, chart.bottom - chart.top) });
  return chart;
}

// Points everything at one token, or at none. The tooltip goes beside the rectangle `near`.
function follow(index, near) {
  document.querySelector(".current")?.classList.remove("current");
  const shown = index !== null && range[0] <= index && index <= range[1];
  for (const chart of charts) {
    const x = chart.x(shown ? index : range[0]);
    fill(chart.cursor, { x1: x, x2: x, visibility: shown ? "visible" : "hidden" }, []);
  }
  simplex.point(index);
  const tip = byId("tip");
  tip.hidden = index === null;
  if (tip.hidden) return;
  tokens.spanIfShown(index)?.classList.add("current");
  tip.replaceChildren(...describe(index));
  const below = near.bottom + tip.offsetHeight + 12 < innerHeight;
  tip.style.top = `${below ? near.bottom + 8 : Math.max(0, near.top - tip.offsetHeight - 8)}px`;
  tip.style.left = `${clamp(near.left, 0, Math.max(0, text.getBoundingClientRect().right - tip.offsetWidth))}px`;
}

function describe(index) {
  const text = trace.special[index] ?? trace.texts[index];
  const chosen = `Probability ${percent(Math.exp(trace.logprob[index]), 1)}, entropy ${fixed(trace.entropy[index], 2)}`;
  const parts = [
    html("strong", {}, `Token ${index}: `, html("bdi", {}, text ? `“${text.replaceAll("\n", "↵")}”` : "part of a character")),
    html("p", {}, space.single ? chosen : `${chosen}, cone ${fixed(space.cone[index], 2)}`),
  ];
  if (!showsKinds()) return parts;
  if (index === trace.thinking - 1) parts.push(html("p", {}, "The marker. The score reads this state."));
  if (index === trace.texts.length - 1) return [...parts, html("p", { class: "note" }, "The last token has no shares.")];
  const kinds = [...space.names.keys()];
  if (kinds.length > LISTED_KINDS) kinds.sort((a, b) => space.shares[b][index] - space.shares[a][index]);
  const rows = kinds.slice(0, LISTED_KINDS).flatMap((kind) => [
    html(kind === leadingKind(index) ? "strong" : "span", {}, swatch(kind), html("bdi", {}, space.names[kind])),
    html("span", {}, percent(space.shares[kind][index])),
    html("span", {}, fixed(space.alignment[kind][index], 3)),
  ]);
  const heads = ["", "share", "alignment"].map((head) => html("span", { class: "note" }, head));
  return [...parts, html("div", {}, ...heads, ...rows)];
}

function followSpan(span) {
  if (span?.dataset?.token === undefined) return follow(null);
  const [near, pane] = [span, text].map((element) => element.getBoundingClientRect());
  follow(near.bottom < pane.top || near.top > pane.bottom ? null : Number(span.dataset.token), near);
}

const text = byId("text");
text.onpointermove = text.onpointerover = ({ target }) => followSpan(target);
text.onpointerleave = () => followSpan(document.activeElement);
text.addEventListener("focusin", ({ target }) => {
  if (target.dataset.token === undefined) return;
  tokens.makeCurrent(Number(target.dataset.token));
  target.setAttribute("aria-describedby", "tip");
  followSpan(target);
});
text.addEventListener("focusout", ({ target }) => {
  target.removeAttribute("aria-describedby");
  follow(null);
});
text.onscroll = () => followSpan(text.querySelector("span:focus") ?? text.querySelector("span:hover"));
text.onkeydown = (event) => {
  if (event.key === "Escape") follow(null);
  const last = trace.texts.length - 1;
  const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -10, ArrowDown: 10, PageUp: -200, PageDown: 200, Home: -last, End: last };
  if (!(event.key in moves) || event.altKey || event.shiftKey) return;
  event.preventDefault();
  tokens.focus(clamp(tokens.current + moves[event.key], 0, last), "nearest");
};

[byId("shares"), byId("entropy")].forEach((element, number) => {
  const tokenAt = (event) => Math.min(Math.round(charts[number].valueAt(event)), range[1]);
  const isDrag = (event) => dragged && Math.abs(event.clientX - dragged.x) > 4;
  element.onpointerdown = (event) => {
    event.preventDefault(); // which would take the focus from the token that a click goes to
    dragged = { x: event.clientX, index: tokenAt(event) };
    element.setPointerCapture(event.pointerId);
  };
  element.onpointermove = (event) => {
    const { top } = byId("shares").getBoundingClientRect();
    follow(tokenAt(event), { left: event.clientX, top, bottom: Infinity });
    if (!isDrag(event)) return;
    const ends = [dragged.index, tokenAt(event)].map((index) => charts[number].x(index));
    fill(charts[number].selection, { x: Math.min(...ends), width: Math.abs(ends[0] - ends[1]) }, []);
  };
  element.onpointerup = (event) => {
    if (!dragged) return;
    const ends = [dragged.index, tokenAt(event)].sort((a, b) => a - b);
    if (isDrag(event) && ends[0] < ends[1]) range = ends;
    dragged = null;
    draw();
    tokens.focus(ends[0], "center");
  };
  element.onpointercancel = () => (dragged = null);
  element.onpointerleave = () => followSpan(document.activeElement);
});

byId("readings").ontoggle = () => {
  tokens.redress();
  draw();
};
byId("whole").onclick = () => {
  range = [0, trace.texts.length - 1];
  draw();
};
byId("smoothing").value = DATA.smoothing;
byId("smoothing").oninput = draw;
byId("space").onchange = ({ target }) => openSpace(target.selectedIndex);
byId("which").onchange = ({ target }) => openTrace(target.selectedIndex);
DATA.traces.forEach(({ title }, i) => byId("which").append(html("option", {}, `${i + 1}. ${title.slice(0, 100)}`)));
byId("which").hidden = DATA.traces.length < 2;
addEventListener("resize", draw);
openTrace(0);
