// An op as a card, with its faults first. Phones list these, and an op's name opens one.

function cardList(target, checks) {
  const root = element("div", { id: "cards" });
  const itemFor = ({ op, why }) => element("article.card",
    element("h2", link({ op: op.name }, element("code.name", breakable(op.name))), testMark(op)),
    why && element("small.why", prose(why)),
    resultsOf(op, target, checks, (cell) => cell.isFault || cell.status === state.status));
  return { root, items: root, itemFor, atATime: 30 };
}

// The op's checks, grouped by how they fared. Groups that are not `prominent` are folded away.
function resultsOf(op, target, checks, prominent) {
  const row = rowOf(target, op);
  const cellOf = (check) => row.get(check);
  const urgency = ({ isFault, isCorner, status }) =>
    (isFault ? isCorner : 2) * STATUSES.length + STATUSES.indexOf(status);
  const recorded = checks.filter(cellOf).sort((a, b) => urgency(cellOf(a)) - urgency(cellOf(b)));
  const lines = (chosen) => grouped(chosen, (check) => likenessOf(cellOf(check))).map((group) =>
    resultLine(op, target, group, cellOf(group[0])));

  const first = recorded.filter((check) => prominent(cellOf(check)));
  const rest = recorded.filter((check) => !first.includes(check));
  const counts = grouped(rest.map(cellOf), (cell) => cell.status)
    .map((cells) => `${cells.length} ${cells[0].status}`).join(", ");
  const lead = recorded.some((check) => cellOf(check).isFault) ? "Otherwise" : "No faults";
  return [
    lines(first),
    rest.length > 0 && element("details", element("summary", `${lead}: ${counts}`), lines(rest)),
  ];
}

// Faults with one cause read as one line, and so do all the checks that pass.
const explanationOf = (cell) =>
  cell.status === "pass" || cell.status === "untested" || cell.causes.length ? "" : cell.reason;
const likenessOf = (cell) =>
  [cell.status, explanationOf(cell), cell.note, ...cell.causes.map((finding) => finding.id)].join();

function resultLine(op, target, checks, cell) {
  return element("div.result",
    element("p", inWords(cell, explanationOf(cell))),
    cell.causes.length === 1 && element("p.faint", "When: ", prose(cell.causes[0].when)),
    cell.note && element("p.faint", cell.note),
    checkLinks(op, target, checks));
}

const checkLinks = (op, target, checks) => element("p.links", checks.map((check) =>
  link({ op: op.name, under: check, in: target.name }, check)));
