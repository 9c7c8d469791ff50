// Elements, numbers in words, and the two settings of every page. Text only ever enters a page as text nodes.
const SVG_TAGS = new Set(["svg", "g", "path", "line", "rect", "circle", "text", "image"]);
const $ = (id) => document.getElementById(id);

/** Makes an element. An attribute such as `onclick` is a listener, and `colour` sets its --tint. */
function el(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "colour") node.style.setProperty("--tint", `rgb(${value.join(" ")})`);
    else node.setAttribute(name, value);
  }
  fill(node, children);
  return node;
}

/** Replaces an element's children. They may be nested in lists, and empty ones are left out. */
function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(Boolean));
}

const button = (text, onclick, attributes = {}) => el("button", { type: "button", onclick, ...attributes }, text);
const count = (n) => n.toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

function clock(seconds) {
  const rest = +(seconds % 60).toFixed(2);
  return `${Math.floor(seconds / 60)}:${rest < 10 ? "0" : ""}${rest}`;
}

/** Hands the browser a file to save. */
function save(name, content) {
  const href = URL.createObjectURL(new Blob([content]));
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const fromBase64 = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));

const authorization = (token) => token ? { Authorization: `Bearer ${token.trim().replace(/[^ -~]/g, "?")}` } : {};
const tokenProblem = (token) => token ? "That token is not the server's." : "Enter the server's token.";

// Each setting is a class of the root element.
const root = document.documentElement;
root.classList.toggle("dark", matchMedia("(prefers-color-scheme: dark)").matches);

function toggleSetting(name) {
  const on = root.classList.toggle(name);
  for (const node of document.querySelectorAll(`[data-setting="${name}"]`)) node.setAttribute("aria-pressed", on);
}

function settingButton(name, text) {
  return button(text, () => toggleSetting(name), { "data-setting": name, "aria-pressed": `${root.classList.contains(name)}` });
}

const outlinesButton = () => settingButton("bare", "Hide outlines");
const themeButton = () => settingButton("dark", "Dark theme");

/** Calls `action` when a letter is pressed outside a text field. */
function onKey(letter, action) {
  addEventListener("keydown", (event) => {
    const typing = event.target.matches?.("input, select");
    if (event.key?.toLowerCase() === letter && !(typing || event.repeat || event.ctrlKey || event.metaKey || event.altKey)) action();
  });
}

onKey("o", () => toggleSetting("bare"));

/** The model, the notice and any caveat. */
function smallPrint({ model, notice, glossary }) {
  return [
    el("p", { class: "notice" }, `${notice} No clinician has verified it.`),
    el("p", { class: "quiet" }, [`Model ${model.name ?? "unknown"}, ${model.precision ?? "unknown precision"}.`, glossary, model.caveat].filter(Boolean).join(" ")),
  ];
}
