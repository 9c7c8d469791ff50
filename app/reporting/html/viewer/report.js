// A whole report (see data.py).
const STATUSES = { ok: "judged", unsuitable: "unsuitable and left out", error: "unreadable" };

function frameCounts({ frames, grades, cards }) {
  const statuses = Object.entries(STATUSES).filter(([status]) => frames[status]).map(([status, words]) => `${count(frames[status])} ${words}`);
  const shares = frames.ok > 1 ? grades.map(([name, n]) => `${name}: ${percent(n / frames.ok)}`) : [];
  return el("p", { class: "quiet" }, `Frames: ${statuses.join(", ")}.`, shares.length && ` ${shares.join(", ")}.`,
    cards.length < frames.ok + frames.unsuitable && ` ${cards.length} have a picture here.`);
}

function seriesSection(data) {
  const { name, conclusions, frames, cards, recording } = data, single = frames.ok + frames.unsuitable + frames.error === 1;
  const keys = cards.filter((data) => data.key).sort((a, b) => b.importance - a.importance), others = cards.filter((data) => !data.key);
  const grid = (shown, title, kind) => shown.length && el("div", { class: kind }, title && el("h3", {}, title),
    el("div", { class: "cards" }, shown.map((data) => card(data, () => enlarge(cards, cards.indexOf(data))))));
  return el("section", { class: "series", tabindex: -1 },
    el("h2", {}, name),
    conclusions.slice(0, single ? 1 : undefined).map((sentence, index) => el("p", { class: index ? "conclusion" : "conclusion first" }, sentence)),
    !single && frameCounts(data),
    data.plot && plot(data.plot, cards),
    grid(keys, "Key frames"),
    keys.length ? grid(others, "Other pictures", recording && "others") : grid(others, null, single && "single"));
}

function problemsSection({ problems, frames }) {
  const more = (frames.error ?? 0) - problems.length;
  return problems.length && el("section", { class: "problems" }, el("h2", {}, "Could not be read"),
    el("ul", {}, problems.map((problem) => el("li", {}, problem)), more > 0 && el("li", {}, `${count(more)} more are in the records.`)));
}

/** `standalone` adds a title and the settings, which the server's page has of its own. */
function report(data, standalone) {
  const sections = new Map(data.series.map((series) => [series.ref, seriesSection(series)]));
  const places = new Map(data.series.flatMap(({ cards }) => cards.map((card, index) => [card.ref, [cards, index]])));

  function opener(row) {
    if (places.has(row.card)) return () => enlarge(...places.get(row.card));
    return sections.has(row.series) && (() => {
      history.pushState(null, "");  // so that Back returns to the list
      sections.get(row.series).scrollIntoView();
      sections.get(row.series).focus({ preventScroll: true });
    });
  }

  const several = data.series_count > 1, listed = data.list.total > 1 && list(data.list, opener);
  if (standalone) document.title = `${data.name} · lesioncap report`;
  // In print this is a table, whose header browsers repeat on every page.
  return el("div", { class: "report" },
    el("div", { class: "running" }, el("p", {}, el("strong", {}, data.name), ` · made ${data.created} · ${data.notice}`)),
    el("div", { class: "sheets" },
      el("header", {},
        el("div", { class: standalone ? "bar" : "bar in-print" }, el("h1", {}, "lesioncap report"), el("span", { class: "quiet" }, `Made ${data.created}`),
          standalone && [outlinesButton(), themeButton(), button("Print", () => print())]),
        smallPrint(data)),
      several && el("section", { class: "overall" }, el("h2", {}, "All series"), el("p", { class: "conclusion first" }, data.headline),
        sections.size < data.series_count && el("p", { class: "quiet" }, `The worst ${sections.size} that could be read follow, with pictures.`)),
      several && listed, [...sections.values()], !several && listed,
      problemsSection(data),
      data.notes.map((note) => el("p", { class: "quiet note" }, note))));
}
