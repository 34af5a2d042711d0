// Draws the state, and turns what the reader does into changes of it.

// Each returns any of: notices, count, hasLegend and content.
const DRAW_VIEW = { ops: opsView, compare: compareView, summary: summaryView, guide: guideView };
const SOME_STATUSES = "This page was written with only some statuses. Other results are left out.";
const fields = $("filters").elements;
let drawn = {}; // the view under the dialog

function draw() {
  const problems = readUrl();
  // Opening or closing a dialog leaves the list, its scroll position and its focus as they are.
  const url = urlWith({}) + PHONE.matches;
  if (url !== drawn.url || problems.some((problem) => !drawn.problems.includes(problem))) {
    drawn = { url, problems };
    drawView(problems);
  }
  drawDialog(currentDetail(), problems);
}

function drawView(problems) {
  const { notices = [], count, hasLegend, content } = DRAW_VIEW[state.view]();
  for (const field of fields) {
    if (field.value !== state[field.name]) field.value = state[field.name];
    field.parentNode.hidden = !field.parentNode.dataset.views.split(" ").includes(state.view);
  }
  for (const tab of $("views").children) {
    tab.href = urlWith({ view: tab.dataset.view });
    tab.ariaCurrent = tab.dataset.view === state.view ? "page" : null;
  }
  document.body.dataset.view = state.view;
  const omission = TARGETS.some((target) => !target.isWhole) && SOME_STATUSES;
  const partial = TARGETS.filter((target) => target.isPartial).map(
    (target) => `The record of ${target.label} is partial: only some ops or checks were run.`,
  );
  fill($("notices"), [...problems, omission, ...partial, ...notices].filter(Boolean).map(notice));
  fill($("count"), count);
  fill($("legend"), hasLegend && legend());
  fill($("view"), content);
  scrollTo(0, 0);
}

function drawDialog(detail, problems) {
  if (!detail) return $("detail").close();
  fill($("detail-title"), detail.title);
  fill($("detail-body"), problems.map(notice), detail.body);
  if (!$("detail").open) $("detail").showModal();
  $("detail-body").scrollTop = 0;
  $("close").focus();
}

for (const [view, label] of Object.entries(VIEWS)) {
  $("views").appendChild(element("a", label)).dataset.view = view;
}
for (const select of $("filters").querySelectorAll("select")) {
  select.append(...OPTIONS[select.name].map(([value, label]) => new Option(label, value)));
  select.onchange = () => go(urlWith({ [select.name]: select.value }));
}
if (DATA.ownOps) fields.q.placeholder = OPS[0]?.name ?? "";
fields.q.oninput = () => go(urlWith({ q: fields.q.value }), "search");
// Enter or leaving the field ends a search, so Back returns to it from the next one.
fields.q.onchange = () => history.replaceState(null, "");
$("filters").onsubmit = (event) => {
  event.preventDefault();
  $("view").querySelector("[tabindex='0'], a")?.focus();
};

addEventListener("click", (event) => {
  const anchor = event.target.closest("a[href^='#']");
  if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  follow(anchor.hash);
});
const closeDialog = () => $("detail").close();
$("close").onclick = closeDialog;
// The dialog's own box is covered by its children, so only a press on the backdrop reaches it.
$("detail").onpointerdown = ({ target }) => {
  $("detail").onclick = target === $("detail") ? closeDialog : null;
};
// However the reader closes the dialog, the URL follows.
$("detail").onclose = () => {
  if (!$("detail").open && (state.op || state.about)) leaveDialog();
};

history.scrollRestoration = "manual";
addEventListener("popstate", draw);
PHONE.addEventListener("change", draw);
draw();
