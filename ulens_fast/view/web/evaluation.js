// The evaluation page: every figure follows the view, the methods chosen and the share deferred.

const ticked = new Set(["U-lens", "entropy alone", "cone alone", DATA.best]);
const EXAMPLES = 3; // on each side of the slider
const slider = byId("deferred");
const view = () => DATA.views[byId("view").selectedIndex];
const drawnMethods = () => [...view().methods.entries()].filter(([, { name }]) => ticked.has(name));
const count = (number) => number.toLocaleString("en");

function estimate(value, interval, signed) {
  const text = (number) => (signed && number >= 0 ? "+" : "") + fixed(100 * number, 1);
  return `${text(value)} [${interval.map(text).join(", ")}]`;
}

function drawTable() {
  const rows = view().methods.map(({ name, auroc, controlled }, kind) => {
    const box = html("input", { type: "checkbox" });
    box.checked = ticked.has(name);
    box.onchange = () => {
      ticked[box.checked ? "add" : "delete"](name);
      draw();
    };
    return html(
      "tr",
      {},
      html("td", {}, html("label", {}, box, " ", swatch(kind), html("bdi", {}, name))),
      html("td", { class: "accuracy" }),
      html("td", {}, estimate(auroc.value, auroc.interval)),
      html("td", {}, controlled ? estimate(controlled.value, controlled.interval) : "–"),
      html("td", {}, kind ? estimate(auroc.lead, auroc.lead_interval, true) : ""),
    );
  });
  byId("methods").replaceChildren(...rows);
}

function draw() {
  const { kept, methods } = view();
  const at = Number(slider.value);
  const { risk, threshold, ranks } = methods[byId("method").selectedIndex];
  const accuracy = risk && [
    ", and ",
    html("strong", {}, `${percent(1 - risk[at], 1)} are right`),
    `, against ${percent(1 - risk[0], 1)} of all`,
  ];
  byId("outcome").replaceChildren(
    `With ${at}% deferred, ${count(kept[at])} of ${count(kept[0])} answers remain`,
    ...(accuracy ?? []),
    `. Their highest score is ${fixed(threshold[at], 3)}.`,
  );
  drawExamples(ranks, kept[at]);
  if (!risk) return;
  document.querySelectorAll(".accuracy").forEach((cell, kind) => {
    cell.textContent = fixed(100 * (1 - methods[kind].risk[at]), 1);
  });
  drawRisk(at);
  drawBins();
}

// On each side, the examples nearest to the cut come first.
function drawExamples(ranks, kept) {
  const order = [...ranks.keys()].sort((a, b) => ranks[a] - ranks[b]);
  const cut = ranks.filter((rank) => rank < kept).length;
  const item = (index) => {
    const { texts, notes } = view().examples[index];
    const [question, response] = texts.map((text) => html("bdi", {}, text));
    const lines = [html("p", { class: "note" }, notes), html("p", {}, html("b", {}, question))];
    return html("li", {}, ...lines, html("p", {}, response));
  };
  byId("kept").replaceChildren(...order.slice(0, cut).slice(-EXAMPLES).reverse().map(item));
  byId("dropped").replaceChildren(...order.slice(cut, cut + EXAMPLES).map(item));
}

function drawRisk(at) {
  const { kept, methods, best } = view();
  const overall = methods[0].risk[0];
  const highest = Math.max(overall, ...drawnMethods().flatMap(([, { risk }]) => risk));
  const up = [0, Math.min(1, 1.1 * highest)];
  const chart = new Chart(
    byId("risk"),
    { range: [0, 1], ticks: ticks([0, 1], 5), label: percent, title: "share of answers kept" },
    { range: up, ticks: ticks(up, 6), label: (y) => `${+(100 * y).toFixed(2)}%`, title: "wrong among those kept" },
  );
  const curve = (risk) => risk.map((y, i) => [kept[i] / kept[0], y]);
  chart.line([[0, overall], [1, overall]], { class: "guide" });
  chart.line(curve(best), { class: "guide" });
  chart.upright(kept[at] / kept[0], { class: "cursor" });
  for (const [kind, { risk }] of drawnMethods().reverse()) {
    const points = curve(risk);
    chart.line(points, { class: "series", style: styleOf(kind) });
    chart.add("circle", { cx: chart.x(points[at][0]), cy: chart.y(points[at][1]), r: 4, style: styleOf(kind) });
  }
}

function drawBins() {
  const { bins, note } = view();
  byId("bins").toggleAttribute("hidden", !bins.length);
  const sizes = bins.map(({ size }) => size);
  byId("bin-note").textContent = bins.length
    ? `Bins hold ${count(Math.min(...sizes))} to ${count(Math.max(...sizes))} answers. 50 is chance, and a bin of one class has no point.`
    : note;
  if (!bins.length) return;
  const label = (bin) => [...new Set(bins[bin].lengths)].join("–");
  const chart = new Chart(
    byId("bins"),
    { range: [-0.5, bins.length - 0.5], ticks: [...bins.keys()], label, title: "generated tokens" },
    { range: [0, 1], ticks: [0, 0.25, 0.5, 0.75, 1], label: (y) => fixed(100 * y, 0), title: "AUROC" },
  );
  chart.line([[-0.5, 0.5], [bins.length - 0.5, 0.5]], { class: "guide" });
  for (const [kind, method] of drawnMethods().reverse()) {
    const points = [...method.by_bin.entries()];
    chart.line(points, { class: "series", style: styleOf(kind) });
    for (const [bin, auroc] of points.filter(([, value]) => value !== null)) {
      const title = svg("title", {}, `${method.name}: ${fixed(100 * auroc, 1)} on ${count(bins[bin].size)} answers`);
      chart.add("circle", { cx: chart.x(bin), cy: chart.y(auroc), r: 4, style: styleOf(kind) }, title);
    }
  }
}

function openView() {
  const { methods, examples, best } = view();
  const chosen = byId("method").value || DATA.best;
  const option = ({ name }) => html("option", { value: name, ...(name === chosen && { selected: "" }) }, name);
  byId("method").replaceChildren(...methods.map(option));
  for (const part of document.querySelectorAll("#signals .examples")) part.hidden = !examples.length;
  for (const part of document.querySelectorAll(".labelled")) part.hidden = !best;
  if (best) drawTable();
  draw();
}

[byId("best").textContent, byId("sure").textContent] = DATA.verdict;
byId("method").onchange = draw;
byId("counts").textContent = DATA.counts;
byId("view").append(...DATA.views.map(({ label }) => html("option", {}, label)));
byId("view").parentElement.hidden = !DATA.excludes;
byId("view").onchange = openView;
slider.oninput = byId("signals").ontoggle = draw;
addEventListener("resize", draw);
openView();
