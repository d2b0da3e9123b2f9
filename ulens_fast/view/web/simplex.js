// The shares as a point among the kinds: in a tetrahedron for four, and otherwise in a polygon.

const ROUTE_POINTS = 3000;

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
      (corners.length === 4 ? corners.slice(i + 1) : [corners[(i + 1) % corners.length]]).map((to) =>
        svg("path", { class: "grid", d: pathThrough([from, to]) }),
      ),
    );
    const route = [];
    const stride = Math.ceil((range[1] - range[0] + 1) / ROUTE_POINTS);
    for (let index = range[0]; index <= range[1]; index += stride) route.push(this.at(index));
    element.replaceChildren(...edges, svg("path", { class: "route", d: pathThrough(route) }));
    corners.forEach(([x, y], kind) => {
      const name = space.names[kind];
      element.append(svg("circle", { cx: x, cy: y, r: 5, style: styleOf(kind) }, svg("title", {}, name)));
      const place = { x: clamp(x, -88, 88), y: y + (y < 0 ? -9 : 17), "text-anchor": "middle" };
      if (corners.length <= 8) element.append(svg("text", place, name));
    });
    const [x, y] = this.place(space.readout);
    if (Number.isFinite(x)) {
      element.append(svg("circle", { class: "readout", cx: x, cy: y, r: 5 }), svg("text", { x: x + 8, y: y - 5 }, "readout"));
    }
    this.dot = element.appendChild(svg("circle", { class: "cursor", r: 4, visibility: "hidden" }));
  }

  point(index) {
    const [x, y] = index === null ? [NaN] : this.at(index);
    fill(this.dot, Number.isFinite(x) ? { cx: x, cy: y, visibility: "visible" } : { visibility: "hidden" }, []);
  }
}
