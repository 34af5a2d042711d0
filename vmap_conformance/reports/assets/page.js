"use strict";
// All text goes in through textContent and attributes, never as markup.

const DATA = JSON.parse(document.getElementById("data").textContent);
// Best first, each with a sign that needs no colour.
const STATUSES = {
  pass: ["✓", "every comparison agreed"],
  fallback: ["↻", "right, but through PyTorch's slow loop"],
  unsupported: ["⊘", "a deliberate refusal"],
  error: ["E", "raises where the reference works"],
  accepts: ["A", "returns where the reference raises"],
  wrong: ["✗", "silently differs from the reference"],
  timeout: ["T", "killed at the time limit"],
  crash: ["C", "the process died"],
  untested: ["·", "nothing could be compared"],
};
const FAULTS = ["error", "accepts", "wrong", "timeout", "crash"];
const ROWS_AT_A_TIME = 120; // drawing every row on each keystroke would lag

const $ = (id) => document.getElementById(id);
const fields = $("filters").elements;
const unique = (values) => [...new Set(values)];
const platformOf = (target) => `${target.device}-${target.dtype}`;
const rulesOf = (target) => (target.rules ? "on" : "off");
const cellAt = (indices, column) => DATA.cells[indices[column]];
let view; // the target, columns and rows that the filters leave

// A line sets each group of checks apart, and the group's name is the heading's tooltip.
function groupMarks(check) {
  const [title, group] = Object.entries(DATA.groups).find(([, checks]) => checks.includes(check));
  return { title, className: group[0] === check ? "first-of-group" : "" };
}

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function offer(select, values, wanted, label = (value) => value) {
  select.replaceChildren(...values.map((value) => new Option(label(value), value)));
  select.value = values.includes(wanted) ? wanted : values[0];
  return select.value;
}

// Each choice narrows the next, so that together they always name a recorded target.
function chooseTarget(state) {
  let left = DATA.targets;
  const release = offer(fields.release, unique(left.map((t) => t.torch)).reverse(), state.release);
  left = left.filter((t) => t.torch === release);
  const platforms = unique(left.map(platformOf));
  const on = offer(fields.on, platforms, platforms.includes(state.on) ? state.on : "cpu-float64");
  left = left.filter((t) => platformOf(t) === on);
  const names = { off: "stock torch", on: "batch_rules" };
  const rules = offer(fields.rules, left.map(rulesOf), state.rules, (value) => names[value]);
  return left.find((t) => rulesOf(t) === rules);
}

function show(state) {
  const target = chooseTarget(state);
  const check = offer(fields.check, ["", ...DATA.checks], state.check, (v) => v || "all");
  const choices = ["", "fault", ...Object.keys(STATUSES)];
  const status = offer(fields.status, choices, state.status, (v) =>
    v === "fault" ? "any fault" : v || "all");
  if (fields.q.value !== (state.q ?? "")) fields.q.value = state.q ?? "";

  const query = fields.q.value.trim().toLowerCase();
  const wanted = status === "fault" ? FAULTS : [status];
  const columns = check ? [DATA.checks.indexOf(check)] : [...DATA.checks.keys()];
  const rows = target.grid.filter(([op, indices]) =>
    columns.some((column) => {
      const cell = cellAt(indices, column);
      return cell && (!status || wanted.includes(cell[0])) &&
        [op, cell[1]].some((text) => text.toLowerCase().includes(query));
    }));
  view = { target, columns, rows };
  $("count").textContent = `${rows.length} of ${target.grid.length} ops. ` +
    (rows.length ? "Pick a cell for its reason; arrow keys move." : "Nothing matches the filters.");
  drawChart();
  drawGrid();
}

function meter(counts = {}) {
  const total = Object.values(counts).reduce((a, b) => a + b, 0);
  const faults = FAULTS.reduce((sum, status) => sum + (counts[status] ?? 0), 0);
  const present = Object.keys(STATUSES).filter((status) => counts[status]);
  const bar = element("div", { className: "bar", role: "img" }, ...present.map((status) => {
    const part = element("span", { className: status, title: `${counts[status]} ${status}` },
      counts[status] / total > 0.05 ? STATUSES[status][0] : "");
    part.style.flexGrow = counts[status];
    return part;
  }));
  bar.ariaLabel = present.map((status) => `${counts[status]} ${status}`).join(", ");
  return element("div", { className: "meter" }, bar, element("span", {}, `${faults}/${total} faulty`));
}

function drawChart() {
  const releases = DATA.targets.filter((t) =>
    platformOf(t) === platformOf(view.target) && t.rules === view.target.rules);
  const head = element("tr", {}, element("th", {}, "check"),
    ...releases.map((t) => element("th", { scope: "col" }, `torch ${t.torch}`)));
  const rows = view.columns.map((column) => DATA.checks[column]).map((check) =>
    element("tr", {}, element("th", { scope: "row" }, check),
      ...releases.map((t) => element("td", {}, meter(t.totals[check])))));
  $("chart").replaceChildren(element("thead", {}, head), element("tbody", {}, ...rows));
}

function drawGrid() {
  const head = element("tr", {}, element("th", {}, "op"), ...view.columns.map((column) =>
    element("th", { scope: "col", ...groupMarks(DATA.checks[column]) }, element("span", {}, DATA.checks[column]))));
  $("grid").replaceChildren(element("thead", {}, head), element("tbody"));
  drawMoreRows();
  const first = $("grid").querySelector("td");
  if (first) first.tabIndex = 0;
}

function drawMoreRows() {
  const body = $("grid").tBodies[0];
  for (const [op, indices] of view.rows.slice(body.rows.length, body.rows.length + ROWS_AT_A_TIME)) {
    body.append(element("tr", {}, element("th", { scope: "row" }, op), ...view.columns.map((column) => {
      const [status, reason] = cellAt(indices, column) ?? [];
      if (!status) return element("td", { tabIndex: -1, ariaLabel: "not recorded" });
      const label = `${status} ${reason}`.trim();
      return element("td", { className: status, tabIndex: -1, title: label, ariaLabel: label },
        STATUSES[status][0]);
    })));
  }
  $("more").hidden = body.rows.length >= view.rows.length;
}

function explainCommand(op, check, target) {
  const quoted = (word) => (/^[\w.]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  return ["vmap-conformance explain", quoted(op), check,
    target.device === "cpu" ? "" : `--device ${target.device}`,
    target.dtype === "float64" ? "" : `--dtype ${target.dtype}`,
    target.rules ? "--rules" : ""].filter(Boolean).join(" ");
}

function openDetail(td) {
  const [op, indices] = view.rows[td.parentNode.sectionRowIndex];
  const column = view.columns[td.cellIndex - 1];
  const cell = cellAt(indices, column);
  if (!cell) return;
  const [status, reason, note] = cell;
  const elsewhere = DATA.targets.filter((t) => platformOf(t) === platformOf(view.target)).map((t) => {
    const other = cellAt(t.grid.find(([name]) => name === op)?.[1] ?? [], column);
    return `torch ${t.torch}${t.rules ? " with batch_rules" : ""}: ${other?.[0] ?? "not recorded"}`;
  });
  const facts = {
    Status: `${status}: ${STATUSES[status][1]}`,
    Reason: reason,
    Note: note,
    "By release": elsewhere.length > 1 && elsewhere.join("\n"),
    "For the case and a script": element("code", {}, explainCommand(op, DATA.checks[column], view.target)),
  };
  $("detail-title").textContent = `${op} under ${DATA.checks[column]}`;
  $("detail-facts").replaceChildren(...Object.entries(facts).filter(([, value]) => value)
    .flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
  $("detail").showModal();
}

function onGridKey(event) {
  const td = event.target.closest("td");
  const [down, right] =
    { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key] ?? [];
  if (!td || (down === undefined && event.key !== "Enter" && event.key !== " ")) return;
  event.preventDefault();
  if (down === undefined) return openDetail(td);
  const rows = $("grid").tBodies[0].rows;
  const row = td.parentNode.sectionRowIndex + down;
  if (row === rows.length) drawMoreRows();
  const next = rows[row]?.cells[td.cellIndex + right];
  if (next?.tagName !== "TD") return;
  $("grid").querySelector("[tabindex='0']").tabIndex = -1;
  next.tabIndex = 0;
  next.focus();
}

function onFilter() {
  show(Object.fromEntries(new FormData($("filters"))));
  const kept = [...new FormData($("filters"))].filter(([, value]) => value);
  history.replaceState(null, "", `#${new URLSearchParams(kept)}`);
}

const showFromUrl = () => show(Object.fromEntries(new URLSearchParams(location.hash.slice(1))));

$("legend").append(...Object.entries(STATUSES).map(([status, [sign, meaning]]) =>
  element("li", { title: meaning }, element("span", { className: status }, sign), status)));
fields.q.addEventListener("input", onFilter);
for (const select of $("filters").querySelectorAll("select")) select.addEventListener("change", onFilter);
$("filters").addEventListener("submit", (event) => event.preventDefault());
$("grid").addEventListener("keydown", onGridKey);
$("grid").addEventListener("click", ({ target }) => target.tagName === "TD" && openDetail(target));
$("grid-frame").addEventListener("scroll", ({ target }) => {
  if (target.scrollHeight - target.scrollTop < 2 * target.clientHeight) drawMoreRows();
});
$("more").addEventListener("click", drawMoreRows);
// The summary would push what is being looked for off the screen.
fields.q.addEventListener("input", () => { $("summary").open = false; });
addEventListener("hashchange", showFromUrl);
showFromUrl();
$("summary").open = !fields.q.value;
