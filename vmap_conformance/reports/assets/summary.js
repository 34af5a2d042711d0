// How many ops have each status, by check: every release side by side, or on a phone the chosen one.

function summaryView() {
  const chosen = chosenTarget();
  if (!chosen) return { notices: [unrecordedNotice()] };
  const releases = PHONE.matches
    ? [chosen]
    : TARGETS.filter((target) => target.on === chosen.on && target.rules === chosen.rules);
  const head = element(
    "tr",
    element("th", { scope: "col" }, "Check"),
    releases.map((target) =>
      element(target === chosen ? "th.chosen" : "th", { scope: "col" }, `torch ${target.torch}`),
    ),
  );
  const groups = Object.entries(DATA.groups).map(([title, checks]) =>
    element(
      "tbody",
      element(
        "tr",
        element("th.group", { colSpan: releases.length + 1, scope: "rowgroup" }, title),
      ),
      checks.map((check) =>
        element(
          "tr",
          element(
            "th",
            { scope: "row" },
            link({ about: check }, element("code", breakable(check))),
          ),
          releases.map((target) => element("td", meter(target, check))),
        ),
      ),
    ),
  );

  const faulty = OPS.map((op) =>
    [...rowOf(chosen, op).values()].filter((cell) => cell.isFault),
  ).filter((faults) => faults.length);
  const corners = faulty.filter((faults) => faults.every((cell) => cell.isCorner));
  const smaller = releases.filter((t) =>
    releases.some((other) => other.checks.length > t.checks.length),
  );
  return {
    notices: [
      smaller.length > 0 &&
        `The records of ${smaller.map((t) => t.torch).join(" and ")} have ` +
          "fewer checks, so fewer faults there need not mean that any were fixed.",
    ],
    count: chosen.isWhole && [
      element("strong", `${plural(faulty.length, "op")} with a fault`),
      ` on ${chosen.label}.`,
      corners.length > 0 && ` Of those, ${corners.length} fail only in corner cases.`,
    ],
    hasLegend: true,
    content: element("table", { id: "chart" }, element("thead", head), groups),
  };
}

function meter(target, check) {
  const counts = target.totals[check];
  if (!counts) return element("span.faint", "not recorded");
  const present = STATUSES.filter((status) => counts[status]);
  const sum = (statuses) => statuses.reduce((total, status) => total + counts[status], 0);
  const faults = sum(present.filter((status) => DATA.statuses[status].isFault));
  const label = (status) => `${counts[status]} ${status}`;
  const bar = element(
    "span.bar",
    { role: "img", ariaLabel: present.map(label).join(", ") },
    present.map((status) =>
      element(
        `span.${status}`,
        { title: label(status), style: `flex-grow: ${counts[status]}` },
        counts[status] > 0.1 * sum(present) && SIGNS[status],
      ),
    ),
  );
  const list = { view: "ops", ...choicesOf(target), check, status: "fault", q: "" };
  return element("div.meter", bar, link(list, `${faults}/${sum(present)} faulty`));
}
