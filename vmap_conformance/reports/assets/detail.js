// What the dialog holds: one result with its findings, or all results of one op.

const unknownDetail = (noun, name) => ({
  title: "Not on this page",
  body: element(
    "p",
    `The link asks for the ${noun} “${name}”, which this page does not have. `,
    noun === "op" && link({ view: "ops", q: name }, "Search for that name"),
  ),
});

// Undefined if the state asks for no dialog.
function currentDetail() {
  if (state.about) return termDetail(state.about);
  if (!state.op) return undefined;
  const op = OP_NAMED.get(state.op);
  const target = state.in ? TARGET_NAMED.get(state.in) : chosenTarget();
  if (!op) return unknownDetail("op", state.op);
  if (!target) return unknownDetail("target", state.in || `torch-${state.release}/${state.on}`);
  if (!state.under) return opDetail(op, target);
  if (!CHECKS.includes(state.under)) return unknownDetail("check", state.under);
  return cellDetail(op, state.under, target);
}

const subtitle = (op, target) =>
  element(
    "p.faint",
    `On ${target.label}. `,
    op.isTest && ["This is a ", termLink("test op"), " of torch's own, which no program calls."],
  );

function opDetail(op, target) {
  const names = (list) =>
    list.length > 0 &&
    separated(
      list.map((name) => element("code", name)),
      ", ",
    );
  return {
    title: element("code", breakable(op.name)),
    body: [
      subtitle(op, target),
      resultsOf(op, target, CHECKS, (cell) => !isQuiet(cell)),
      facts([
        ["Spelled", names(op.spellings)],
        ["Called by", names(op.modules)],
        ["Calls", names(op.overloads)],
      ]),
    ],
  };
}

function cellDetail(op, check, target) {
  const cell = rowOf(target, op).get(check);
  const reasons = cell?.reasons.map(({ code, meaning }) =>
    element("p", element("code", code), meaning && ": ", prose(meaning)),
  );
  const address =
    location.href.split("#")[0] + urlWith({ op: op.name, under: check, in: state.in });
  return {
    title: [element("code", breakable(op.name)), " under ", element("code", check)],
    body: [
      subtitle(op, target),
      element(
        "p.verdict",
        cell ? [chip(cell), " ", DATA.statuses[cell.status].meaning] : "Not recorded.",
      ),
      cell?.note && element("p.note", withLinks(cell.note)),
      cell?.causes.map(findingSection),
      facts([
        ["Reason", reasons?.length > 0 && reasons],
        ["Check", prose(DATA.checks[check])],
        ["By release", byRelease(op, check, target)],
      ]),
      element("h3", "Run it yourself"),
      installation(target),
      element(
        "p",
        cell?.isFault
          ? "This shrinks the fault to its smallest case, and writes a script:"
          : "This runs the check again:",
      ),
      copyable(explainCommand(op.name, check, target), "command"),
      element("h3", "Link to this result"),
      copyable(address, "link"),
    ],
  };
}

function findingSection(finding) {
  const upstream = finding.upstream.map((href) =>
    element("a", { href, rel: "noreferrer" }, href.replace("https://", "")),
  );
  return element(
    `section.finding${finding.ordinary ? "" : ".corner"}`,
    element("p.reach", finding.ordinary ? "Ordinary calls can meet this" : "Corner case"),
    element("h3", prose(finding.title)),
    facts([
      ["What", prose(finding.what)],
      ["When", prose(finding.when)],
      ["Workaround", prose(finding.workaround)],
      [
        "Seen",
        [
          `${finding.releases[0].toUpperCase()}${finding.releases.slice(1)}. ${finding.rules}. `,
          link({ view: "ops", q: finding.id, check: "", status: "" }, "List the ops that have it"),
        ],
      ],
      ["Upstream", upstream.length > 0 && separated(upstream, ", ")],
    ]),
    copyable(`${DATA.preamble}\n\n${finding.repro}`, "repro", finding.repro.trim()),
    element(
      "details",
      element("summary", "The last line fails. The copy includes these imports and helpers"),
      element("pre", { tabIndex: 0 }, DATA.preamble.trim()),
    ),
  );
}

// These links change only the dialog, and leave the filters behind it alone.
function byRelease(op, check, current) {
  const alike = TARGETS.filter((target) => target.on === current.on);
  if (alike.length < 2) return null;
  const releases = unique(alike.map((target) => target.torch));
  const entry = (target) => {
    const cell = target && rowOf(target, op).get(check);
    if (!cell) return element("span.faint", "not recorded");
    return element(
      "a",
      {
        href: urlWith({ op: op.name, under: check, in: target.name }),
        ariaCurrent: String(target === current),
      },
      chip(cell),
    );
  };
  const sides = unique(alike.map((target) => target.rules));
  return element(
    "table.releases",
    element(
      "tr",
      element("td"),
      sides.map((rules) =>
        element("th", { scope: "col" }, rules ? ["with ", termLink("batch_rules")] : "stock torch"),
      ),
    ),
    releases.map((release) =>
      element(
        "tr",
        element("th", { scope: "row" }, release),
        sides.map((rules) =>
          element("td", entry(alike.find((t) => t.torch === release && t.rules === rules))),
        ),
      ),
    ),
  );
}

function explainCommand(op, check, target) {
  const quoted = (word) => (/^[\w.]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  return [
    "vmap-conformance explain",
    quoted(op),
    check,
    target.device !== "cpu" && `--device ${target.device}`,
    target.dtype !== "float64" && `--dtype ${target.dtype}`,
    target.rules && "--rules",
    DATA.ownOps && "--db MODULE:LIST",
  ]
    .filter(Boolean)
    .join(" ");
}
