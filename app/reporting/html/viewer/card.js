// One frame: its picture, its outlines and its caption (see card.py).
const STATUS_NAMES = { unsuitable: "Unsuitable", error: "Unreadable" };

/** A frame's outlines, each over a dark line that shows it against any tissue. They are never filled. */
function outlines({ outlines: all }) {
  return all.map(({ polygons, colour, region }) => {
    const d = polygons.map((points) => `M${points.map(([x, y]) => `${x + 0.5} ${y + 0.5}`).join("L")}Z`).join("");
    return el("g", { class: "outline", colour, "data-region": region }, el("path", { class: "shade", d }), el("path", { d }));
  });
}

/** A drawing whose children are placed in a frame's own pixels, which may be oblong. */
function frameDrawing({ size: [width, height], aspect }, label, ...children) {
  return el("svg", { class: "picture", viewBox: `0 0 ${width * aspect} ${height}`, role: "img", "aria-label": label },
    el("g", { transform: `scale(${aspect} 1)` }, children));
}

function picture(data) {
  const { url, size: [width, height] } = data.picture;
  return frameDrawing(data.picture, data.title, el("image", { href: url, width, height, preserveAspectRatio: "none" }), outlines(data));
}

/** The caption, in which each run of words that rests on a region is marked with that region's colour. */
function caption({ record, outlines: all }) {
  if (!record.tokens.length) return el("p", { class: "caption" }, record.caption ?? `${STATUS_NAMES[record.status]}: ${record.reason}`);
  const runs = [];
  for (const { text, region } of record.tokens) {
    if (runs.at(-1)?.region === region) runs.at(-1).text += text;
    else runs.push({ text, region });
  }
  return el("p", { class: "caption" }, runs.map(({ text, region }) => {
    if (region == null) return text;
    const colour = all.find((outline) => outline.region === region)?.colour;
    return [text.match(/^\s*/)[0], el("span", { "data-region": region, colour }, text.trimStart())];
  }));
}

/** A grade's name, coloured by its place among the grades. */
function gradeBadge(name, rank, grades) {
  return el("strong", { class: `badge ${rank === 0 ? "mild" : rank === grades - 1 ? "severe" : "moderate"}` }, name);
}

/** All that is said of a frame. */
function description(data) {
  const { record, measurements, remarks, grades } = data;
  const findings = Object.entries(record.observed ?? {}).map(([name, level]) => [capital(name), level ?? "not stated"]);
  const figures = [...measurements, ...findings].map(([label, value]) =>
    el("div", { class: ["normal", "none"].includes(value) ? null : "marked" }, el("dt", {}, label), el("dd", {}, value)));
  const legend = data.outlines.map(({ name, colour, region }) =>
    el("li", { colour }, region == null ? capital(name) : button(capital(name), null, { "data-region": region })));
  return el("div", { class: "description" },
    caption(data),
    figures.length && el("dl", { class: "figures" }, figures),
    remarks.map((remark) => el("p", { class: "remark" }, `${capital(remark)}.`)),
    grades.length && el("div", { class: "grades" }, grades.map(({ name, share, chosen }) =>
      el("label", { class: chosen ? "chosen" : null }, `${name} · ${percent(share)}`, el("progress", { value: share })))),
    legend.length && el("ul", { class: "legend" }, legend));
}

function cardHeading(tag, { title, key, grades }) {
  const rank = grades.findIndex((grade) => grade.chosen);
  return el(tag, { class: "card-heading" }, rank >= 0 && gradeBadge(grades[rank].name, rank, grades.length),
    el("span", {}, title), key && el("small", {}, capital(key)));
}

/** Within `node`, pointing at, tapping or focusing a word or a region lights up both. A tap's light stays on. */
function linkRegions(node) {
  let tapped;
  const regionOf = (event) => event.target.closest("[data-region]")?.dataset.region;
  const light = (region) => {
    for (const part of node.querySelectorAll("[data-region]")) part.classList.toggle("lit", part.dataset.region === region);
    node.classList.toggle("pointed", region != null);
  };
  node.addEventListener("click", (event) => light(tapped = regionOf(event)));
  for (const type of ["pointerover", "focusin"]) node.addEventListener(type, (event) => light(regionOf(event) ?? tapped));
  for (const type of ["pointerleave", "focusout"]) node.addEventListener(type, () => light(tapped));
  return node;
}

/** A frame in a page. `enlarge` opens it in the dialog. */
function card(data, enlarge) {
  const onclick = (event) => {
    const tapsRegion = event.pointerType === "touch" && event.target.closest("[data-region]");
    if (!tapsRegion) enlarge();
  };
  return linkRegions(el("article", { class: `card ${data.record.status}${data.key ? " key" : ""}` },
    cardHeading("h3", data),
    data.picture && el("button", { type: "button", class: "enlarge", onclick, "aria-label": `Enlarge ${data.title}` }, picture(data)),
    description(data)));
}
