// The list of every recording, still and passed-over file (see listing.py), to search and to sort.
const ROWS_AT_ONCE = 500;
const LIST_COLUMNS = [["name", "File"], ["result", "Result"], ["detail", "Caption, summary or reason"]];

/** `opener` takes a row, and returns a function that goes to its pictures, if it has any. */
function list({ rows: given, total }, opener) {
  const rows = given.map((row) => ({ ...row, text: `${row.name} ${row.result} ${row.detail}`.toLowerCase() }));
  const { compare } = new Intl.Collator("en", { numeric: true });
  let column = "result", reversed = false, limit = ROWS_AT_ONCE;

  function row(data) {
    const open = opener(data);
    return el("tr", {}, el("td", {}, open ? button(data.name, open, { class: "link" }) : data.name),
      el("td", {}, capital(data.result)), el("td", {}, data.detail));
  }

  function show() {
    const wanted = search.value.trim().toLowerCase(), found = rows.filter(({ text }) => text.includes(wanted));
    if (column !== "result") found.sort((a, b) => compare(a[column], b[column]));  // they come with the worst result first
    if (reversed) found.reverse();
    fill(body, found.slice(0, limit).map(row));
    more.hidden = found.length <= limit;
    tally.textContent = `${count(found.length)} of ${count(rows.length)}`
      + (total > rows.length ? `; ${count(total - rows.length)} milder or unjudged ones are only in the records` : "");
    headers.forEach((header, index) => {
      const descending = reversed !== (column === "result");
      header.setAttribute("aria-sort", LIST_COLUMNS[index][0] !== column ? "none" : descending ? "descending" : "ascending");
    });
  }

  const headers = LIST_COLUMNS.map(([name, text]) => el("th", { scope: "col" }, button(text, () => {
    [column, reversed] = [name, name === column && !reversed];
    show();
  }, { class: "link" })));
  const search = el("input", { type: "search", oninput: show }), body = el("tbody", {}), tally = el("span", { class: "quiet", role: "status" });
  const more = button("Show more", () => { limit += ROWS_AT_ONCE; show(); });
  show();
  return el("section", { class: "list" },
    el("div", { class: "bar" }, el("h2", {}, "Every file"), tally, el("label", {}, "Search ", search)),
    el("div", { class: "rows", tabindex: 0, role: "group", "aria-label": "Rows" }, el("table", {}, el("thead", {}, el("tr", {}, headers)), body), more));
}
