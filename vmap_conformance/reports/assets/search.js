// Finds ops by any name that people use for them, and says why each was found.

// One form for the many ways to write a name, as in `lookup`: `F.relu(x)` is `nn.functional.relu`.
const REWRITES = DATA.rewrites.map(([pattern, result]) => [new RegExp(pattern, "i"), result]);
const normalised = (name) =>
  REWRITES.reduce((text, rewrite) => text.replace(...rewrite), name.trim()).toLowerCase();

const MAX_PASTED_NAMES = 3; // of a traceback, the end says most

const lastPart = (key) => key.slice(key.lastIndexOf(".") + 1);
const KEYS = new Map(
  OPS.flatMap((op) => [op.name, ...op.spellings, ...op.modules])
    .concat(OVERLOADS.map((overload) => overload.name))
    .map((name) => [name, normalised(name)]),
);
const keyOf = (name) => KEYS.get(name) ?? normalised(name);

// A way to match takes an op and its cells, and returns why they match, or nothing.
const among = (field, test, why) => (op) => {
  const found = op[field].find((name) => test(keyOf(name)));
  return found && `${why} \`${found}\``;
};

function exactWays(query, key, isWhole) {
  const pasted = query.toLowerCase().match(/\w+::\w+(\.\w+)?/g) ?? [];
  const overloads = /^\w+::\S+$/.test(key) ? [key] : pasted;
  // Many ops call `aten::sum`, and only one is named after it.
  const stems = overloads.map((name) => name.split(/::|\./)[1].replace(/_$/, ""));
  const isNamesake = (op) =>
    stems.includes(keyOf(op.name).replace("nn.functional.", "").replace(".", "_"));
  const isOverload = (name) =>
    overloads.some((each) => name === each || name.startsWith(`${each}.`));
  const isKey = (name) => name === key;
  const endsInKey = (name) => !isWhole && lastPart(name) === key;
  const byModule = among("modules", (name) => isKey(name) || endsInKey(name), "called by");
  const isMeant = (finding) =>
    finding.id === key ||
    finding.errors.some((part) => query.toLowerCase().includes(part.toLowerCase()));
  return [
    (op) => op.name === query && "exact name",
    (op) => op.spellings.includes(query) && keyOf(op.name) === key && `spelled \`${query}\``,
    (op) => keyOf(op.name) === key && "exact name",
    among("spellings", isKey, "spelled"),
    (op) => keyOf(op.name).startsWith(`${key}.`) && `name starts with \`${query}\``,
    among("spellings", endsInKey, "spelled"),
    (op) => endsInKey(keyOf(op.name)) && `name ends in \`${key}\``,
    (op) => op.name.startsWith("nn.") && byModule(op),
    byModule,
    (op, cells) =>
      cells
        .flatMap((cell) => cell.causes)
        .filter(isMeant)
        .map((finding) => `has the finding “${finding.title}”`)[0],
    (op) => isNamesake(op) && among("overloads", isOverload, "calls")(op),
    among("overloads", isOverload, "calls"),
    // Only a whole code matches, or `var` would find every `no-inplace-variant`.
    (op, cells) =>
      cells
        .flatMap((cell) => cell.reasons.map(({ code }) => code))
        .filter((code) => isKey(code.toLowerCase()) || isOverload(code.toLowerCase()))
        .map((code) => `has the reason \`${code}\``)[0],
    among("forward", isOverload, "reaches"),
    among("backward", isOverload, "its derivative reaches"),
  ];
}

function partialWays(key) {
  const inName = (test) => (op) =>
    [op.name.toLowerCase(), keyOf(op.name)].some(test) && `name contains \`${key}\``;
  const starts = (name) => name.startsWith(key) || lastPart(name).startsWith(key);
  return [
    inName((name) => name.split(/[._]/).includes(key)),
    inName(starts),
    inName((name) => name.includes(key)),
    among("spellings", starts, "spelled"),
    among("modules", starts, "called by"),
  ];
}

// For an autograd node such as `CdistBackward0`, which is named after an overload.
function nodeWays(key) {
  const packet = key.match(/^([a-z0-9]+)backward\d+$/)?.[1];
  const isPacket = (name) => name.split(/::|\./)[1].replaceAll("_", "") === packet;
  if (!packet) return [];
  return [among("overloads", isPacket, "calls"), among("forward", isPacket, "reaches")];
}

// For a pasted message that names an op in passing: the ways for each place where it may do so.
const pastedAttempts = (query) =>
  DATA.namePatterns.flatMap((pattern) =>
    Array.from(query.matchAll(new RegExp(pattern, "gi")), ([, name]) => [
      ...exactWays(name, normalised(name), true),
      ...exactWays(name, `aten::${normalised(name)}`, true),
      ...nodeWays(normalised(name)),
    ]).slice(-MAX_PASTED_NAMES),
  );

// For a method of some variable, and for an overload that is half typed or lacks its namespace.
function looseWays(key) {
  const method = key.replace(/^(?!nn\.|linalg\.|fft\.|special\.)(\w+\.)+/, "tensor.");
  const starts = (name) => name.startsWith(key) || name.startsWith(`aten::${key}`);
  return [
    among("spellings", (name) => name === method, "spelled"),
    among("overloads", starts, "calls"),
    among("forward", starts, "reaches"),
    among("backward", starts, "its derivative reaches"),
    ...nodeWays(key),
  ];
}

// Returns [{op, why}], best first. `cellsOf` gives the cells whose reasons and findings count.
function search(text, cellsOf) {
  const query = text.trim();
  // `no-rule` is a reason code, and no subtraction.
  const key = /^\w{2,}-[\w-]*$/.test(query) ? query.toLowerCase() : normalised(query);
  if (!key) return OPS.map((op) => ({ op }));
  const matching = (ways) =>
    OPS.flatMap((op) => {
      const cells = cellsOf(op);
      for (const [rank, way] of ways.entries()) {
        const why = way(op, cells);
        if (why) return { op, why, rank };
      }
      return [];
    }).sort((a, b) => (a.rank > 0 && a.op.isTest) - (b.rank > 0 && b.op.isTest) || a.rank - b.rank);

  // `torch.mm` is a whole name, while `mm` may be the start or a part of one.
  const attempts = [[...exactWays(query, key, false), ...partialWays(key)], looseWays(key)];
  if (/\W/.test(query)) attempts.unshift(exactWays(query, key, true));
  if (/\s/.test(query)) attempts.push(...pastedAttempts(query));
  for (const ways of attempts) {
    const found = matching(ways);
    if (found.length) return found;
  }
  return [];
}

// The names that share the most pairs of letters with a query that found nothing.
function nearNames(query) {
  const pairsOf = (name) => new Set(Array.from(` ${name}`, (_, i) => ` ${name} `.slice(i, i + 2)));
  const wanted = pairsOf(lastPart(normalised(query)));
  const likeness = (op) => {
    const own = pairsOf(lastPart(keyOf(op.name)));
    return (2 * [...own].filter((pair) => wanted.has(pair)).length) / (own.size + wanted.size);
  };
  return OPS.map((op) => [op.name, likeness(op)])
    .filter(([, share]) => share >= 0.5)
    .sort((a, b) => b[1] - a[1] || a[0].length - b[0].length)
    .slice(0, 4)
    .map(([name]) => name);
}
