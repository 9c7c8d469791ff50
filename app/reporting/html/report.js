// Draws a report from JSON (see data.py). Text only ever enters the page as text nodes.
"use strict";
const lesioncap = (() => {
  const SVG = new Set(["svg", "g", "path", "line", "rect", "circle", "text", "image", "title"]);
  const AXES = { time_s: "time (min:s)", position_mm: "distance along the vessel (mm)", frame: "frame", image: "image" };
  const STATUSES = { ok: "judged", unsuitable: "unsuitable and left out", error: "unreadable" };
  const WIDTH = 1100, LEFT = 70, RIGHT = 20, PANEL = 120, GAP = 34;

  function el(tag, attributes, ...children) {
    const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
    for (const [name, value] of Object.entries(attributes)) if (value != null) node.setAttribute(name, value);
    node.append(...children.flat(2).filter((child) => child || child === 0));
    return node;
  }

  const count = (n) => n.toLocaleString("en");
  const percent = (share) => `${Math.round(100 * share)}%`;
  const capital = (text) => text[0].toUpperCase() + text.slice(1);
  const colour = (region) => `r${Math.min(region, 4)}`;
  const outline = (polygons) => polygons.map((points) => `M${points.map(([x, y]) => `${x + 0.5} ${y + 0.5}`).join("L")}Z`).join("");
  // An object lists keys such as "2" before "0-1", whatever order they came in.
  const byGrade = (values) => Object.entries(values ?? {}).sort(([a], [b]) => a.localeCompare(b));
  const tally = (frames) => Object.entries(STATUSES).filter(([status]) => frames[status])
    .map(([status, words]) => `${count(frames[status])} ${words}`).join(", ");

  function clock(seconds) {
    const rest = +(seconds % 60).toFixed(2);
    return `${Math.floor(seconds / 60)}:${rest < 10 ? "0" : ""}${rest}`;
  }

  /** One frame: its picture, its regions and its caption. Pointing at a word or a region lights up the other. */
  function card({ title, record, remarks, contours, grade_names, picture, key }) {
    const linked = (region) => region == null ? {} : { "data-region": region, class: colour(region) };
    const words = record.tokens.length
      ? record.tokens.map(({ text, region }) => el("span", linked(region), text))
      : record.caption ?? `${capital(record.status)}: ${record.reason}`;
    const legend = record.regions.map((region, index) => {
      const size = region.area_mm2 != null ? `${region.area_mm2.toFixed(2)} mm²` : percent(region.weight);
      return el("li", { ...linked(index), tabindex: 0 }, `${capital(region.kind)}, ${region.position}, ${size}`);
    });
    for (const part of Object.keys(contours)) legend.push(el("li", { class: part }, capital(part)));
    const node = el("article", { class: `card ${record.status}${key ? " key" : ""}`, tabindex: -1 },
      el("h3", {}, title, key && el("small", {}, capital(key))),
      picture && el("svg", { class: "picture", viewBox: `0 0 ${picture.size[0] * picture.aspect} ${picture.size[1]}`, role: "img", "aria-label": title },
        el("g", { transform: `scale(${picture.aspect} 1)` },
          el("image", { href: picture.url, width: picture.size[0], height: picture.size[1], preserveAspectRatio: "none" }),
          Object.entries(contours).map(([part, polygons]) => el("path", { class: part, d: outline(polygons) })),
          record.regions.map((region, index) => el("path", { ...linked(index), d: outline(region.polygons) })))),
      el("p", { class: "caption" }, words),
      record.observed && el("dl", { class: "observed" }, Object.entries(record.observed).map(([finding, level]) =>
        el("div", { class: ["normal", "none"].includes(level) ? null : "abnormal" },
          el("dt", {}, capital(finding)), el("dd", {}, level ?? "not stated")))),
      remarks.map((remark) => el("p", { class: "remark" }, capital(remark))),
      record.grade && el("div", { class: "grades" }, byGrade(record.grade.probabilities).map(([label, share]) =>
        el("label", { class: label === record.grade.label ? "chosen" : null },
          `${grade_names[label]} · ${percent(share)}`, el("progress", { value: share })))),
      el("ul", { class: "legend" }, legend));
    const light = (region) => {
      for (const part of node.querySelectorAll("[data-region]")) part.classList.toggle("lit", part.dataset.region === region);
      node.classList.toggle("pointed", region != null);
    };
    for (const type of ["pointerover", "focusin"]) node.addEventListener(type, (event) => light(event.target.dataset.region));
    for (const type of ["mouseleave", "focusout"]) node.addEventListener(type, () => light(undefined));
    return node;
  }

  function ticks(low, high, most, steps = [1, 2, 5, 10]) {
    const least = (high - low || 1) / most, power = 10 ** Math.floor(Math.log10(least));
    const step = steps.map((step) => step * power).find((step) => step >= least), found = [];
    for (let n = Math.ceil(low / step); n * step <= high + 1e-9; n++) found.push(+(n * step).toPrecision(10));
    return found;
  }

  /** A panel, with a top and ticks fitted to its values where it states none. */
  function fitted(panel, columns) {
    const high = panel.high ?? (1.1 * Math.max(...columns.map((column) => column[panel.field] ?? 0)) || 1);
    return { ...panel, high, marks: panel.ticks ?? ticks(panel.low, high, 4).map((value) => [value, count(value)]) };
  }

  /** The summary along a series. A marker under it leads to each frame that is shown. */
  function plot(data, cards, nodes) {
    const { axis, range: [first, last], columns, segment } = data, panels = data.panels.map((panel) => fitted(panel, columns));
    const x = (at) => +(LEFT + 8 + (at - first) / (last - first || 1) * (WIDTH - LEFT - RIGHT - 16)).toFixed(1);
    const bottom = panels.length * (PANEL + GAP), width = Math.max((WIDTH - LEFT - RIGHT) / columns.length, 2);
    const drawn = panels.map(({ name, field, low, high, marks, stepped }, index) => {
      const top = GAP + index * (PANEL + GAP), y = (value) => +(top + PANEL * (high - value) / (high - low)).toFixed(1);
      const line = columns.map((column, at) => {
        if (column[field] == null) return "";
        const [across, down] = [x(column.x), y(column[field])];
        if (columns[at - 1]?.[field] == null) return `M${across} ${down}h0`;
        return stepped ? `H${across}V${down}` : `L${across} ${down}`;
      });
      return el("g", {},
        el("text", { class: "name", x: LEFT, y: top - 9 }, name),
        segment && el("rect", { class: "segment", x: x(segment[0]), width: Math.max(x(segment[1]) - x(segment[0]), 2), y: top, height: PANEL }),
        columns.map((column) => column.unsuitable > 0 && el("rect", {
          class: "unsuitable", x: x(column.x) - Math.min(width, 16) / 2, width: Math.min(width, 16),
          y: top + PANEL * (1 - column.unsuitable), height: PANEL * column.unsuitable })),
        marks.map(([value, text]) => [el("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(value), y2: y(value) }),
          el("text", { class: "mark", x: LEFT - 8, y: y(value) + 4 }, text)]),
        columns.map((column) => (column.dots ?? []).map((rank) =>
          el("circle", { class: axis === "image" ? "still" : "raw", cx: x(column.x), cy: y(rank), r: columns.length > 60 ? 2.5 : 5 }))),
        el("path", { class: field, d: line.join("") }));
    });
    const across = ticks(first, last, 10, axis === "time_s" && last > 100 ? [1, 1.5, 3, 6, 12] : undefined)
      .filter((at) => axis === "time_s" || axis === "position_mm" || Number.isInteger(at))
      .map((at) => el("text", { class: "tick", x: x(at), y: bottom + 36 }, axis === "time_s" ? clock(at) : count(at)));
    const markers = cards.map(({ x: at, key, title }, index) => {
      if (at == null) return null;
      const marker = el("path", { class: `marker${key ? " key" : ""}`, d: `M${x(at)} ${bottom + 4}l7 13h-14z` }, el("title", {}, title));
      marker.addEventListener("click", () => nodes[index].focus());
      return marker;
    }).reverse();
    const keys = [
      data.legend,
      columns.some((column) => column.unsuitable) && [["unsuitable", "Unsuitable or unreadable"]],
      [["key", "Key frame"], ["marker", "Other frame shown"]],
    ].filter(Boolean).flat();
    return el("figure", {},
      el("svg", { class: "plot", viewBox: `0 0 ${WIDTH} ${bottom + 60}`, role: "img", "aria-label": `Summary by ${AXES[axis]}` },
        drawn, across, markers, el("text", { class: "tick", x: (LEFT + WIDTH - RIGHT) / 2, y: bottom + 55 }, AXES[axis])),
      el("ul", { class: "legend" }, keys.map(([kind, words]) => el("li", { class: kind }, words))));
  }

  function series({ name, conclusions, frames, grades, grade_names, cards, plot: data }) {
    const nodes = cards.map(card), readable = frames.ok + frames.unsuitable;
    const shares = byGrade(grades).map(([label, n]) => `${grade_names[label]}: ${percent(n / frames.ok)}`).join(", ");
    return el("section", {},
      el("h2", {}, name),
      conclusions.map((sentence, index) => el("p", { class: index ? "conclusion" : "conclusion first" }, sentence)),
      el("p", { class: "quiet" }, `Frames: ${tally(frames)}.`, shares && frames.ok > 1 && ` ${shares}.`,
        cards.length < readable && ` ${cards.length} are shown, key frames first.`),
      data && plot(data, cards, nodes),
      el("div", { class: "cards" }, nodes));
  }

  /** The result of a run of several series, and a line on each, the worst first. */
  function overall({ headline, listed, series: shown }) {
    return el("section", { class: "overall" },
      el("h2", {}, "All series"),
      el("p", { class: "conclusion first" }, headline),
      el("table", {},
        el("tr", {}, ["Series", "Result", "Summary"].map((heading) => el("th", {}, heading))),
        listed.map(({ name, result, conclusion }) => el("tr", {}, [name, result, conclusion].map((text) => el("td", {}, text))))),
      shown.length < listed.length && el("p", { class: "quiet" }, `The first ${shown.length} follow, with pictures.`));
  }

  /** Fills `root` with a whole report. */
  function render(root, data) {
    const { model, problems } = data, more = (data.frames.error ?? 0) - problems.length;
    root.classList.add("lesioncap");
    root.replaceChildren(...[
      el("header", {},
        el("h1", {}, "lesioncap report"),
        el("p", { class: "quiet" }, `Model ${model.name ?? "unknown"}, ${model.precision ?? "unknown precision"}. `,
          "Point at an underlined word to see its region."),
        el("p", { class: "notice" }, `${data.notice} No clinician has verified it.`),
        model.caveat && el("p", { class: "caveat quiet" }, model.caveat)),
      data.listed.length > 1 && overall(data),
      ...data.series.map(series),
      problems.length && el("section", { class: "problems" }, el("h2", {}, "Could not be read"),
        el("ul", {}, problems.map((problem) => el("li", {}, problem)), more > 0 && el("li", {}, `${count(more)} more are in results.csv.`))),
      ...data.notes.map((note) => el("p", { class: "quiet note" }, note)),
    ].filter(Boolean));
  }

  return { render, card };
})();
