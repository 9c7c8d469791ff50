// The summary along a series (see plot.py). It is drawn at the width that it has, so its text keeps its size.
const AXES = { time_s: "time (min:s)", position_mm: "distance along the vessel (mm)", frame: "frame", image: "image" };
const PLOT = { left: 66, right: 16, gap: 30, inset: 8, panel: 120 };

function ticks(low, high, most, steps = [1, 2, 5, 10]) {
  const least = (high - low || 1) / most, power = 10 ** Math.floor(Math.log10(least));
  const step = steps.map((step) => step * power).find((step) => step >= least), found = [];
  for (let n = Math.ceil(low / step); n * step <= high + 1e-9; n++) found.push(+(n * step).toPrecision(10));
  return found;
}

/** Where a plot of this width places a value of its axis, and the reverse. */
function plotScale({ range: [first, last] }, width) {
  const start = PLOT.left + PLOT.inset, perUnit = (width - start - PLOT.right - PLOT.inset) / (last - first || 1);
  return { x: (at) => +(start + (at - first) * perUnit).toFixed(1), at: (x) => first + (x - start) / perUnit };
}

function plotPanel({ axis, columns, bands }, panel, x, { width, top, height }) {
  const { name, field, low, stepped } = panel;
  const high = panel.high ?? (1.1 * Math.max(...columns.map((column) => column[field] ?? 0)) || 1);
  const marks = panel.ticks ?? ticks(low, high, height / 30).map((value) => [value, count(value)]);
  const y = (value) => +(top + height * (high - value) / (high - low)).toFixed(1);
  const bar = Math.min(Math.max((width - PLOT.left - PLOT.right) / columns.length, 2), 16);
  const line = columns.map((column, at) => {
    if (column[field] == null) return "";
    const [across, down] = [x(column.x), y(column[field])];
    if (columns[at - 1]?.[field] == null) return `M${across} ${down}h0`;
    return stepped ? `H${across}V${down}` : `L${across} ${down}`;
  });
  const dot = (column, rank) =>
    el("circle", { class: axis === "image" ? "still" : "raw", cx: x(column.x), cy: y(rank), r: bar > 10 ? 5 : 2.5 });
  return el("g", {},
    el("text", { class: "name", x: PLOT.left, y: top - 9 }, name),
    bands.map(({ span: [from, to], style }) =>
      el("rect", { class: `band ${style}`, x: x(from), width: Math.max(x(to) - x(from), 3), y: top, height })),
    columns.map(({ x: at, unsuitable }) => unsuitable > 0 &&
      el("rect", { class: "unjudged", x: x(at) - bar / 2, width: bar, y: top + height * (1 - unsuitable), height: height * unsuitable })),
    marks.map(([value, text]) => [
      el("line", { x1: PLOT.left, x2: width - PLOT.right, y1: y(value), y2: y(value) }),
      el("text", { class: "mark", x: PLOT.left - 8, y: y(value) + 4 }, text)]),
    columns.map((column) => (column.dots ?? []).map((rank) => dot(column, rank))),
    el("path", { class: `curve ${field}`, d: line.join("") }));
}

function plotDrawing(data, cards, width, panelHeight = PLOT.panel) {
  const { axis, range: [first, last], panels } = data, { x } = plotScale(data, width);
  const bottom = panels.length * (panelHeight + PLOT.gap), labels = bottom + (cards.length ? 36 : 18);
  const across = ticks(first, last, Math.max(width / 110, 2), axis === "time_s" && last > 100 ? [1, 1.5, 3, 6, 12] : undefined)
    .filter((at) => axis === "time_s" || axis === "position_mm" || Number.isInteger(at));
  return el("svg", { class: "plot", viewBox: `0 0 ${width} ${labels + 24}`, "aria-hidden": "true" },
    panels.map((panel, index) => plotPanel(data, panel, x, { width, top: PLOT.gap + index * (panelHeight + PLOT.gap), height: panelHeight })),
    across.map((at) => el("text", { class: "tick", x: x(at), y: labels }, axis === "time_s" ? clock(at) : count(at))),
    cards.map(({ x: at, key }) => at != null && el("path", { class: `marker${key ? " key" : ""}`, d: `M${x(at)} ${bottom + 4}l7 13h-14z` })),
    el("text", { class: "tick", x: (PLOT.left + width) / 2, y: labels + 19 }, AXES[axis]));
}

function plotLegend({ legend, bands, columns }, cards) {
  const keys = new Map([...legend, ...bands.map(({ style, name }) => [style, style === "worst" ? capital(name) : "Other episode, as severe or worse"])]);
  if (columns.some((column) => column.unsuitable)) keys.set("unjudged", "Unsuitable or unreadable");
  if (cards.some((card) => card.key)) keys.set("marker key", "Key frame");
  if (cards.some((card) => !card.key)) keys.set("marker", "Other picture");
  return el("ul", { class: "legend" }, [...keys].map(([kind, words]) => el("li", { class: kind }, words)));
}

/** The card nearest to a place on the axis. Within a band, that is one of the band's own. */
function nearestCard({ bands }, cards, at) {
  const within = ([from, to], value) => from <= value && value <= to;
  const band = bands.find(({ span }) => within(span, at));
  const distance = ({ x }) => x == null ? Infinity : Math.abs(x - at) + (band && !within(band.span, x) ? 1e9 : 0);
  return cards.reduce((best, card, index) => distance(card) < distance(cards[best]) ? index : best, 0);
}

/** A plot that leads to its pictures: by a click or a tap, or by the arrow keys and Enter. */
function plot(data, cards) {
  let width = 1100, chosen = Math.max(cards.findIndex((card) => card.key), 0);

  function choose(index) {
    chosen = Math.min(Math.max(index, 0), cards.length - 1);
    node.setAttribute("aria-valuenow", chosen + 1);
    node.setAttribute("aria-valuetext", cards[chosen].title);
    node.querySelector(".cursor")?.remove();
    const x = plotScale(data, width).x(cards[chosen].x ?? data.range[1]);
    node.firstChild.append(el("line", { class: "cursor", x1: x, x2: x, y1: PLOT.gap, y2: data.panels.length * (PLOT.panel + PLOT.gap) + 4 }));
    hint.textContent = `Click or press Enter for the picture of ${cards[chosen].title}.`;
  }

  function draw() {
    fill(node, plotDrawing(data, cards, width));
    choose(chosen);
  }

  function pointAt({ clientX }) {
    const box = node.getBoundingClientRect();
    choose(nearestCard(data, cards, plotScale(data, width).at((clientX - box.left) * width / box.width)));
  }

  function onkeydown(event) {
    const index = { ArrowLeft: chosen - 1, ArrowRight: chosen + 1, Home: 0, End: cards.length - 1 }[event.key];
    if (event.altKey || (index == null && !["Enter", " "].includes(event.key))) return;
    event.preventDefault();
    if (index == null) enlarge(cards, chosen);
    else choose(index);
  }

  const hint = el("p", { class: "hint quiet" });
  const node = el("div", {
    class: "timeline", tabindex: 0, role: "slider", "aria-label": `Pictures by ${AXES[data.axis]}`,
    "aria-valuemin": 1, "aria-valuemax": cards.length, onkeydown, onpointermove: pointAt,
    onclick: (event) => { pointAt(event); enlarge(cards, chosen); },
  });
  draw();
  new ResizeObserver(() => {
    if (!node.clientWidth || node.clientWidth === width) return;
    width = node.clientWidth;
    requestAnimationFrame(draw);
  }).observe(node);
  return el("figure", {}, node, plotLegend(data, cards), hint);
}
