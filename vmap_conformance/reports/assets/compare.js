// What changes between two targets, in the order of `vmap-conformance diff`: regressions first.

// Undefined where nothing changed. A side says nothing of the checks that it has not run.
function kindOfChange(old, now, check, before, after) {
  if (old && now) return DATA.changes[`${old.verdict} ${now.verdict}`];
  if (now && before.covered.includes(check)) return "new";
  if (old && after.covered.includes(check)) return "removed";
}

function compareView() {
  const [before, after] = [state.before, state.after].map((name) => TARGET_NAMED.get(name));
  const cellsOf = (op) => [...rowOf(before, op).values(), ...rowOf(after, op).values()];
  const changes = search(state.q, cellsOf).flatMap(({ op, why }) =>
    CHECKS.flatMap((check) => {
      const [old, now] = [before, after].map((target) => rowOf(target, op).get(check));
      const kind = kindOfChange(old, now, check, before, after);
      return kind ? { op, why, check, old, now, kind, opensIn: now ? after : before } : [];
    }),
  );
  const ofKind = (kind) => changes.filter((change) => change.kind === kind);
  const kinds = DATA.kinds.filter((kind) => ofKind(kind).length);

  const shared = CHECKS.filter((check) => [before, after].every((t) => t.checks.includes(check)));
  const lopsided = shared.length < Math.max(before.checks.length, after.checks.length);
  const counts = kinds.map((kind) => `${kind}: ${ofKind(kind).length}`);
  return {
    notices: [
      lopsided &&
        `Only ${plural(shared.length, "check")} can be compared, because the others are ` +
          "recorded on one side only.",
    ],
    count: [
      element("strong", changes.length ? plural(changes.length, "change") : "No changes"),
      state.q.trim() && " among the ops found",
      changes.length > 0 && ` (${counts.join(", ")})`,
      before === after ? ". Choose two different targets." : ".",
    ],
    content: [shortcuts(), kinds.map((kind) => changeList(kind, ofKind(kind)))],
  };
}

function shortcuts() {
  const pair = ([before, after]) =>
    link(
      { before: before.name, after: after.name },
      `${before.torch} → ${after.rules ? "with batch_rules" : after.torch}`,
    );
  return element(
    "p.links.shortcuts",
    SUGGESTED_PAIRS.map(pair),
    link({ before: state.after, after: state.before }, "⇄ Swap sides"),
  );
}

function changeList(kind, changes) {
  const side = (cell) => (cell ? [chip(cell), " ", element("code.faint", cell.reason)] : "—");
  const alike = grouped(
    changes,
    ({ op, old, now }) => `${op.index} ${old?.verdict} ${now?.verdict}`,
  );
  const rows = alike.map((group) => {
    const { op, why, opensIn } = group[0];
    // A line looks like a corner case only if all of its checks are one.
    const [old, now] = ["old", "now"].map(
      (key) => (group.find((change) => !change[key]?.isCorner) ?? group[0])[key],
    );
    return element(
      "tr",
      element(
        "th",
        { scope: "row" },
        element("code.name", breakable(op.name)),
        testMark(op),
        why && element("small.why", prose(why)),
      ),
      element("td.before", side(old)),
      element("td.after", side(now)),
      element(
        "td",
        checkLinks(
          op,
          opensIn,
          group.map((change) => change.check),
        ),
      ),
    );
  });
  const head = ["Op", "Before", "After", "Checks"].map((name) =>
    element("th", { scope: "col" }, name),
  );
  const title = `${kind[0].toUpperCase()}${kind.slice(1)} (${changes.length})`;
  return element(
    "details.changes",
    { open: true },
    element("summary", element("h2", title)),
    element("table", element("thead", element("tr", head)), element("tbody", rows)),
  );
}
