// The shares as a point among the kinds: in a tetrahedron for four, and otherwise in a polygon.

const ROUTE_POINTS = 3000;
const LONGEST_LABEL = 22;
// In half widths across, and lines down.
const LABEL_PLACES = [-1, 1, 0, -2, 2, -3, 3, -4, 4].flatMap((down) => [0, 0.7, -0.7, 1, -1].map((across) => [across, down]));

class Simplex {
  constructor(element) {
    Object.assign(this, { element, turn: 0.2, tilt: 0.4 });
    element.onpointerdown = (event) => element.setPointerCapture(event.pointerId);
    element.onpointermove = (event) => {
      if (event.buttons) this.rotate(event.movementX / 80, event.movementY / 80);
    };
    element.onkeydown = (event) => {
      const by = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
      if (!by) return;
      event.preventDefault();
      this.rotate(by[0] / 8, by[1] / 8);
    };
  }

  static caption(kinds) {
    if (kinds === 4) return "Path in the tetrahedron of kinds (drag to turn)";
    return kinds < 4 ? "Path between the kinds" : `Path between the ${kinds} kinds, flattened`;
  }

  rotate(turn, tilt) {
    this.turn += turn;
    this.tilt = clamp(this.tilt + tilt, -1.5, 1.5);
    this.draw(this.space, this.shares, this.range);
  }

  cornersOf(kinds) {
    return Array.from({ length: kinds }, (_, kind) => {
      if (kinds !== 4) {
        const angle = (2 * Math.PI * kind) / kinds - (kinds === 2 ? Math.PI / 2 : 0);
        return [88 * Math.sin(angle), -88 * Math.cos(angle)];
      }
      const [radius, height] = kind ? [Math.sqrt(8) / 3, -1 / 3] : [0, 1];
      const angle = (2 * Math.PI * kind) / 3 + this.turn;
      const down = radius * Math.cos(angle) * Math.sin(this.tilt) - height * Math.cos(this.tilt);
      return [104 * radius * Math.sin(angle), 104 * down + 8];
    });
  }

  place(shares) {
    return [0, 1].map((axis) =>
      shares.reduce((sum, share, kind) => sum + (share ?? NaN) * this.corners[kind][axis], 0),
    );
  }

  at(index) {
    return this.place(this.shares.map((series) => series[index]));
  }

  // `shares` has a smoothed series for each kind, and `range` is the first and last token to draw.
  draw(space, shares, range) {
    Object.assign(this, { space, shares, range, corners: this.cornersOf(shares.length) });
    const { corners, element } = this;
    const edges = corners.flatMap((from, i) =>
      (corners.length === 4 ? corners.slice(i + 1) : [corners[(i + 1) % corners.length]]).map((to) => [from, to]),
    );
    const route = [];
    const stride = Math.ceil((range[1] - range[0] + 1) / ROUTE_POINTS);
    for (let index = range[0]; index <= range[1]; index += stride) route.push(this.at(index));
    const grid = edges.map((ends) => svg("path", { class: "grid", d: pathThrough(ends) }));
    element.replaceChildren(...grid, svg("path", { class: "route", d: pathThrough(route) }));
    const labels = [];
    corners.forEach(([x, y], kind) => {
      const name = space.names[kind];
      element.append(svg("circle", { cx: x, cy: y, r: 5, style: styleOf(kind) }, svg("title", {}, name)));
      if (corners.length <= 8) labels.push([[x, y], name]);
    });
    const [x, y] = this.place(space.readout);
    if (Number.isFinite(x)) {
      element.append(svg("circle", { class: "readout", cx: x, cy: y, r: 5 }));
      labels.push([[x, y], "readout"]);
    }
    const along = ([from, to]) => Array.from({ length: 21 }, (_, i) => from.map((v, axis) => v + ((to[axis] - v) * i) / 20));
    const thinned = route.filter((_, i) => i % Math.ceil(route.length / 40) === 0);
    this.label(labels, [...edges.flatMap(along), ...thinned]);
    this.dot = element.appendChild(svg("circle", { class: "cursor", r: 4, visibility: "hidden" }));
  }

  // Each [point, text] goes as near to its point as it can: in view, off the dots and the other
  // labels, and if possible off the `lines`, which are given as points.
  label(labels, lines) {
    const view = this.element.viewBox.baseVal;
    const taken = labels.map(([[x, y]]) => ({ x, y, width: 10, height: 10 }));
    const meet = (a, b) => 2 * Math.abs(a.x - b.x) < a.width + b.width && 2 * Math.abs(a.y - b.y) < a.height + b.height;
    for (const [[x, y], name] of labels) {
      const letters = [...name];
      const short = letters.length > LONGEST_LABEL ? `${letters.slice(0, LONGEST_LABEL - 1).join("")}…` : name;
      const text = this.element.appendChild(svg("text", { "text-anchor": "middle", "dominant-baseline": "central" }, short));
      const [width, height] = [text.getComputedTextLength() + 4, 15];
      const boxes = LABEL_PLACES.map(([across, down]) => {
        const box = {
          x: clamp(x + across * (width / 2 + 6), view.x + width / 2, view.x + view.width - width / 2),
          y: clamp(y + down * (height - 2), view.y + height / 2, view.y + view.height - height / 2),
          width,
          height,
        };
        const crossed = lines.filter(([x, y]) => meet(box, { x, y, width: 0, height: 0 })).length;
        const distance = Math.abs(across) + 6 * Math.max(0, Math.abs(down) - 1);
        return { ...box, cost: 1000 * taken.filter((other) => meet(box, other)).length + crossed + distance };
      });
      const best = boxes.reduce((a, b) => (b.cost < a.cost ? b : a));
      taken.push(best);
      fill(text, { x: best.x, y: best.y }, []);
    }
  }

  point(index) {
    const [x, y] = index === null ? [NaN] : this.at(index);
    fill(this.dot, Number.isFinite(x) ? { cx: x, cy: y, visibility: "visible" } : { visibility: "hidden" }, []);
  }
}
