// Each choice of files is an entry, with its own options and its own result. Later ones never change it.
const MODEL_OPTIONS = $("page").dataset.options.split(" ");
const DOWNLOADS = {
  "report.html": "Report", "results.csv": "Table", "results.jsonl": "Records", "summary.json": "Summary", "dicom.zip": "DICOM objects",
};
const afterToken = [];  // what to send again once there is another token

function optionsInWords({ scale, mask, findings }) {
  return [scale && `${scale} mm a pixel`, mask && `the mask ${mask.name}`, findings && `the findings ${findings}`].filter(Boolean).join(", ");
}

/** The form that captions these files again. A scale, a mask or findings are only ever given here, to files already chosen. */
function againForm(files, options) {
  const every = $("every").cloneNode(true), takesMask = MODEL_OPTIONS.includes("mask");
  const scale = el("input", { name: "scale", inputmode: "decimal", size: 8, autocomplete: "off", value: options.scale });
  const mask = el("input", { name: "mask", type: "file" });
  const findings = el("input", { name: "findings", placeholder: "bleeding=yes, mes=2", autocomplete: "off", value: options.findings });
  const problem = el("span", { class: "failed", role: "alert" });
  every.removeAttribute("id");
  every.value = options.every;
  const onsubmit = (event) => {
    event.preventDefault();
    const number = scale.value.trim().replace(",", ".");
    problem.textContent = number && !(+number > 0) ? `"${scale.value}" is not a number of millimetres, such as 0.02.` : "";
    if (!problem.textContent) addEntry(files, { every: every.value, scale: number, mask: mask.files[0], findings: findings.value.trim() });
  };
  return el("form", { class: "fields", onsubmit },
    el("label", { class: "sampling" }, "Frames of a clip ", every),
    takesMask && el("label", {}, "mm per pixel ", scale),
    takesMask && files.length === 1 && el("label", {}, "Mask ", mask),
    MODEL_OPTIONS.includes("findings") && el("label", {}, "Findings ", findings),
    el("button", {}, `Caption ${files.length > 1 ? "these" : "this"} again`), problem);
}

/** What has been seen before the last frame, which must not pass for the whole result. */
function soFar({ done, total, headline, plot: data, card: latest }, width) {
  return headline && el("section", { class: "so-far" },
    el("h2", {}, `Unfinished: ${count(done)} of about ${count(total)} frames`),
    el("p", { class: "conclusion" }, `So far. ${headline}`),
    data && el("figure", {}, plotDrawing(data, [], width)),
    card(latest, () => enlarge([latest], 0)));
}

function downloadButtons(name, files) {
  const stem = name.replace(/\.\w{1,4}$/, "");
  return Object.entries(DOWNLOADS).filter(([file]) => files[file]).map(([file, words]) => {
    const { text, base64 } = files[file];
    return button(words, () => save(`${stem}-${file}`, text ?? fromBase64(base64)), { "aria-label": `Download: ${words}` });
  });
}

function printOnly(entry) {
  entry.classList.add("printing");
  addEventListener("afterprint", () => entry.classList.remove("printing"), { once: true });
  print();
}

function addEntry(files, options) {
  if (!files.length) return;
  const name = nameOf(files), given = optionsInWords(options);
  const status = el("span", { class: "status", role: "status" }), tools = el("div", { class: "tools" }), outcome = el("div", { class: "outcome" });
  const entry = el("details", { class: "entry", open: "" },
    el("summary", {}, el("strong", {}, name + (given && `, with ${given}`)), status), tools, againForm(files, options), outcome);
  const remove = button("Remove", () => entry.remove());

  function say(text, failed = false) {
    status.textContent = text;
    status.classList.toggle("failed", failed);
  }

  async function run() {
    const sending = new AbortController(), bar = el("progress", { "aria-label": `Progress of ${name}` });
    fill(tools, bar, button("Cancel", () => sending.abort()));
    say("Sending…");
    try {
      for await (const line of captionFiles(files, options, sending.signal)) {
        if (line.progress) {
          Object.assign(bar, { max: line.progress.total, value: line.progress.done });
          say(`Captioned ${count(line.progress.done)} of about ${count(line.progress.total)} frames…`);
          fill(outcome, soFar(line.progress, Math.max(outcome.clientWidth - 38, 300)));
        } else if (line.report) {
          const unread = !line.report.frames.ok && !line.report.frames.unsuitable;
          say(unread ? line.report.problems[0] : line.report.headline, unread);
          fill(outcome, report(line.report, false));
          entry.classList.toggle("stills", !line.report.series.some((series) => series.recording));
          if (!unread) foldEarlier(entry);
        } else {
          return fill(tools, el("span", {}, "Download"), downloadButtons(name, line.files), button("Print", () => printOnly(entry)), remove);
        }
      }
      throw new Error("The answer ended early.");
    } catch (error) {
      if (error instanceof TokenRefusal) afterToken.push(() => entry.isConnected && run());
      if (sending.signal.aborted) say("Cancelled, so there is no result for the whole.", true);
      else say(error instanceof Refusal ? error.message : `${name} could not be sent, or the server stopped before it was done.`, true);
      fill(tools, remove);
    }
  }

  $("results").prepend(entry);
  run();
}

/** Folds the finished entries below one, which still show their results in a line. */
function foldEarlier(entry) {
  for (let earlier = entry.nextElementSibling; earlier; earlier = earlier.nextElementSibling) {
    if (!earlier.querySelector(".tools progress")) earlier.open = false;
  }
}

$("top").append(outlinesButton(), themeButton());
for (const input of [$("file"), $("folder")]) input.addEventListener("change", () => {
  addEntry(chosenFiles(input), { every: $("every").value });
  input.value = "";
});
$("settings").addEventListener("submit", (event) => event.preventDefault());
$("token").addEventListener("change", () => afterToken.splice(0).forEach((send) => send()));
for (const type of ["dragover", "dragleave", "drop"]) document.addEventListener(type, async (event) => {
  if (event.target.name === "mask") return;
  event.preventDefault();
  $("drop").classList.toggle("over", type === "dragover");
  if (type === "drop") addEntry(await droppedFiles(event.dataTransfer), { every: $("every").value });
});
