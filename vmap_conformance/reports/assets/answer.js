// What the search means, in words above the list. No filter on checks or statuses changes it.

const MAX_INDIRECT_OPS = 8; // if more ops reach an overload, their faults say nothing about it

// Empty if the search is only a part of a name.
function answerTo(query) {
  if (!query.trim()) return [];
  const meanings = meaningsOf(query);
  const overloads = unique([
    ...meanings.flatMap(({ name, overloads }) => (name.includes("::") ? overloads : [])),
    ...overloadsIn(query).filter((name) => loopsOver(name).length),
  ]);
  const obstacle = obstacleIn(query);
  const names = [
    query,
    ...meanings.map(({ name }) => name).filter((name) => name.startsWith("nn.")),
  ];
  const applies = ({ isLifted }) => !(isLifted && meanings.length && chosenSetting().rules);
  const topics = obstacle ? [] : unique(names.flatMap(pitfallsNamed)).filter(applies);
  const findings = findingsIn(query);
  const isFallback = /not yet implemented the batching rule/i.test(oneLine(query));
  const parts = [
    (obstacle || findings.length > 0) && showsNoTransform(query) && element("p", DATA.noTransform),
    obstacle &&
      element(
        "p",
        !obstacle.names && element("strong", "torch refuses this. "),
        prose(obstacle.advice),
      ),
    isFallback && element("p", prose(DATA.fallbackWarning)),
    aboutFindings(findings, query),
    // Beside an error with its own cause, "vmap has a batching rule for it" would mislead.
    (isFallback || !obstacle) && overloads.slice(0, 4).map(aboutOverload),
    // The record cannot call a call safe that has just failed.
    meanings
      .filter((meaning) => !(meaning.isUnswept && (obstacle || topics.length)))
      .map((meaning) => aboutMeaning(meaning, isPasted(query))),
    topics.map(({ advice }) => element("p", prose(advice))),
    aboutWords(query),
  ]
    .flat(Infinity)
    .filter(Boolean);
  return parts.length ? [element("section.answer", parts)] : [];
}

function aboutFindings(findings, query) {
  const item = (finding) =>
    element(
      "li",
      link({ finding: finding.id }, prose(finding.title)),
      ". ",
      prose(`When: ${finding.when} Workaround: ${finding.workaround} `),
      element("span.faint", seenText(finding, chosenTarget())),
    );
  const isId = FINDINGS.has(wordIn(query));
  return (
    findings.length > 0 && [
      !isId &&
        element("p", element("strong", "If a plain loop works, this message can come from:")),
      element("ul", findings.map(item)),
    ]
  );
}

function aboutOverload(name) {
  const [setting, target] = [chosenSetting(), chosenTarget()];
  const looping = unique(loopsOver(name).map((each) => each.target));
  const say = (...children) => element("p", element("code", name), ": ", children);
  if (looping.includes(target)) {
    const withRules = !target.rules && targetFor({ ...target, rules: true });
    return say(
      `on ${target.label}, vmap has no batching rule for it, and loops over the batch. `,
      withRules && !looping.includes(withRules) && "With batch_rules no recorded call loops.",
    );
  }
  if (looping.length) {
    const here = target ? "no recorded call loops over it" : "nothing is recorded";
    return say(`on ${labelOf(setting)}, ${here}. vmap does loop over it on:`, targetLinks(looping));
  }
  const kind = Object.keys(DATA.support).find((each) =>
    DATA.overloadsBySupport[each].includes(name),
  );
  const isIndexed = setting.torch === DATA.indexedTorch && !setting.rules;
  return (
    kind &&
    say(
      `in stock torch ${DATA.indexedTorch}, ${DATA.support[kind]}.`,
      !isIndexed && ` That is not known for ${labelOf(setting)}.`,
    )
  );
}

function aboutMeaning({ name, ops, isIndirect, isUnswept, safeties }, isInMessage) {
  const code = element("code", name);
  if (isUnswept) {
    const check = element("code", "vmap_conformance.check(fn, example_args)");
    return element("p", element("strong", "Nothing is known about ", code), [
      ", because no recorded op calls it. To test your own call, use ",
      check,
      ".",
    ]);
  }
  if (isInMessage || !ops.size || (isIndirect && ops.size > MAX_INDIRECT_OPS)) return null;
  const subject = [isIndirect && "the ops that reach ", code];
  const its = safeties ? [{ safeties }] : Array.from(ops, (index) => OPS[index]);
  return verdictOn(subject, its, chosenSetting(), choicesOf);
}

function aboutWords(query) {
  const target = chosenTarget();
  const aboutCheck = (check) => {
    const others = TARGETS.filter((other) => other.checks.includes(check));
    return element(
      "p",
      element("strong", "The check ", element("code", check)),
      ": ",
      prose(`${DATA.aboutChecks[check]} `),
      others.includes(target)
        ? link({ q: "", check }, "Show every op under it")
        : [`It is not recorded for ${labelOf(chosenSetting())}.`, targetLinks(others)],
    );
  };
  const checks = checksIn(query);
  if (checks.length) return checks.map(aboutCheck);
  const sentences = Object.hasOwn(DATA.words, wordIn(query)) ? DATA.words[wordIn(query)] : [];
  return sentences.map((sentence) => element("p", prose(sentence)));
}
