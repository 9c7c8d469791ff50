// The bedside page (see screen.py). A result is shown only until it is overdue by this page's own clock.
const TEXT_MS = 400;  // between two changes of the words, which could not be read at the video's rate
const CHECK_MS = 100, RETRY_MS = 500, SILENCE_MS = 2000, MAX_KEPT = 60;
const video = $("video").getContext("bitmaprenderer"), kept = [];
const freshUntil = { frame: 0, result: 0 };
let run, started = false, trouble = null, written = { at: 0 };

const ask = (path, options) =>
  fetch(path, { headers: authorization($("token").value), signal: AbortSignal.timeout(SILENCE_MS), ...options });
const pause = (ms) => new Promise((done) => setTimeout(done, ms));

/** Shows why there is no result, and takes down any that is there. */
function check() {
  const now = performance.now();
  const lost = trouble ?? (!started ? "Waiting for the source…" : now > freshUntil.frame ? "No picture from the source." : null);
  const problem = lost ?? (now > freshUntil.result ? "No current result." : null);
  $("alarm").hidden = !problem;
  if (!problem) return true;
  $("alarm").classList.toggle("late", !lost);
  if ($("alarm").textContent !== problem) $("alarm").textContent = problem;
  if (written.key !== "none") {
    fill($("verdict"), el("strong", { class: "none" }, "No result"));
    for (const id of ["drawing", "said", "delay"]) fill($(id));
    written = { key: "none", at: 0 };
  }
  return false;
}

function verdict({ card: { record, grades }, steady_grade: steady }) {
  if (record.status !== "ok") return [el("strong", { class: "none" }, record.status === "error" ? "No result" : "Unsuitable view"), record.reason];
  const rank = grades.findIndex(({ name }) => name === steady);
  return steady && [gradeBadge(steady, rank, grades.length), el("p", { class: "quiet" }, "Over the last second. The latest frame:")];
}

function showResult(result) {
  const { card: data, steady_grade: steady } = result, now = performance.now(), key = `${data.record.status} ${steady}`;
  freshUntil.result = now + result.fresh_for_ms;
  if (!check()) return;
  if (data.outlines.length || $("drawing").firstChild) fill($("drawing"), data.outlines.length && frameDrawing(result, "The latest outlines", outlines(data)));
  if (key === written.key && now - written.at < TEXT_MS) return;
  written = { key, at: now };
  fill($("verdict"), verdict(result));
  fill($("said"), data.record.status === "ok" && description(data));
  $("delay").textContent = `Delay: ${Math.round(result.age_ms)} ms`;
}

async function showFrame(frame, jpeg) {
  freshUntil.frame = performance.now() + frame.fresh_for_ms;
  started = true;
  const bitmap = await createImageBitmap(new Blob([jpeg]));
  if ($("video").width !== bitmap.width || $("video").height !== bitmap.height) Object.assign($("video"), { width: bitmap.width, height: bitmap.height });
  video.transferFromImageBitmap(bitmap);
}

/** Draws the server's news until it fails or the run ends. */
async function follow() {
  const response = await ask("about");
  $("ask").hidden = response.status !== 401;
  if (response.status === 401) return trouble = tokenProblem($("token").value);
  const about = await response.json();
  $("name").textContent = `lesioncap live: ${about.source}`;
  fill($("small-print"), smallPrint(about));
  if (about.run !== run) {  // another run may be another patient's
    run = about.run;
    kept.length = 0;
    for (const id of ["kept", "note", "so-far"]) fill($(id));
  }
  for (let seen = {}; ;) {
    const width = Math.round($("screen").clientWidth * devicePixelRatio);
    const bytes = new Uint8Array(await (await ask(`news?${new URLSearchParams({ ...seen, width })}`)).arrayBuffer());
    const lineEnd = bytes.indexOf(10), news = JSON.parse(new TextDecoder().decode(bytes.subarray(0, lineEnd)));
    seen = news.seen;
    trouble = news.ended ? `The run has ended. ${news.problem ?? ""}` : news.problem && `The source is lost. ${news.problem}`;
    const drawn = news.frame && showFrame(news.frame, bytes.subarray(lineEnd + 1));
    if (news.result) showResult(news.result);
    if ("plot" in news) fill($("so-far"), news.plot && plotDrawing(news.plot, [], $("so-far").clientWidth, 66));
    if (!check() && news.ended) return;
    await drawn;
  }
}

async function keep() {
  try {
    const { card: data, overlay, error } = await (await ask("keep", { method: "POST" })).json();
    if (error) return $("note").textContent = error;
    if (overlay) save(`lesioncap-frame${data.record.frame}.overlay.png`, fromBase64(overlay));
    kept.unshift(data);
    kept.splice(MAX_KEPT);
    $("note").textContent = `Kept ${data.title}, ${overlay ? "among the browser's downloads" : "in the study's folder"}.`;
    fill($("kept"), kept.map((one, index) =>
      el("button", { type: "button", class: "enlarge", "aria-label": `Enlarge ${one.title}`, onclick: () => enlarge(kept, index) }, picture(one))));
  } catch {
    $("note").textContent = "The frame was not kept, since lesioncap did not answer.";
  }
}

const fullScreen = () => document.fullscreenElement ? document.exitFullscreen() : root.requestFullscreen();

root.classList.add("dark");
fill($("tools"), button("Keep this frame (K)", keep), outlinesButton(), button("Full screen", fullScreen), themeButton());
onKey("k", keep);
onKey("f", fullScreen);
$("ask").addEventListener("submit", (event) => event.preventDefault());
setInterval(check, CHECK_MS);
(async () => {
  for (;; await pause(RETRY_MS)) {
    await follow().catch(() => {
      if (!trouble?.startsWith("The run has ended")) trouble = "The connection to lesioncap is lost.";
    });
    check();
  }
})();
