// What a name means. All rules and the table come from knowledge/name_keys.py and name_search.py.

const NAMES = DATA.search;
const regex = (pattern) => new RegExp(pattern, "i");
const [CODE_TO_NAME, NAME_TO_KEY] = [NAMES.codeToName, NAMES.nameToKey].map((rewrites) =>
  rewrites.map(([pattern, result]) => [regex(pattern), result]),
);
const rewritten = (text, rewrites) => rewrites.reduce((now, each) => now.replace(...each), text);
const nameIn = (code) => rewritten(code.trim(), CODE_TO_NAME);

// As `NameSearch.meaning`, but it gives the meaning's number.
function numberOfMeaning(code) {
  const name = nameIn(code);
  const key = NAMES.variants
    .filter(([when]) => regex(when).test(name))
    .map(([, pattern, result]) => rewritten(name, NAME_TO_KEY).replace(regex(pattern), result))
    .flatMap((each) => [each, each.toLowerCase()])
    .find((each) => Object.hasOwn(NAMES.table, each));
  return key === undefined ? [] : [NAMES.table[key]];
}

// As `NameSearch.meanings_in`.
function numbersInMessage(message) {
  for (const pattern of NAMES.namesInMessage) {
    const names = Array.from(message.matchAll(new RegExp(pattern, "gi")), ([, name]) => name);
    const numbers = unique(names.flatMap(numberOfMeaning));
    if (numbers.length || names.some((name) => name.includes("::"))) {
      return numbers.slice(0, NAMES.maxNamesInMessage);
    }
  }
  return [];
}

// As `without_earlier_output`, and on one line.
const oneLine = (query) =>
  query
    .slice(Math.max(0, query.search(regex(DATA.traceback))))
    .trim()
    .replace(/\s+/g, " ");
const showsNoTransform = (query) =>
  regex(DATA.traceback).test(query) && !regex(DATA.ofATransform).test(oneLine(query));
const isMessage = (query) => regex(NAMES.message).test(oneLine(query));

// A line of code, such as `y = F.grid_sample(x, grid)`, is a question about its op and no error.
const isPasted = (query) =>
  isMessage(query) && !/^(return |[\w., ]+= *)?[\w.]+\((?!.*\): ).*\)$/.test(oneLine(query));

// The innermost frame of a traceback, and the message. The other frames name ops that did not fail.
function frameAndMessage(text) {
  const last = Array.from(text.matchAll(/File "[^"]*", line \d+|-> ?\d+ |❱/g)).at(-1);
  if (!last) return ["", text];
  const rest = text.slice(last.index);
  const start = Math.max(0, rest.search(/\b[\w.]*(Error|Exception|Warning): /));
  return [rest.slice(0, start), rest.slice(start)];
}

// The ops that the innermost frame calls, or writes in place with.
function opsInFrame(query) {
  const [frame] = frameAndMessage(oneLine(query));
  const calls = frame.match(/(\b[A-Za-z_][\w.]*|\.\w+)(?=\()|[-+*/]=/g) ?? [];
  const numbers = calls.flatMap(numberOfMeaning).flatMap((number) => NAMES.meanings[number][1]);
  return unique(numbers).map((number) => OPS[number]);
}

// The meanings of a name or of a pasted message.
function meaningsOf(query) {
  const text = oneLine(query);
  if (obstacleIn(query)?.isTraced) return [];
  const inMessage = isMessage(text) ? numbersInMessage(frameAndMessage(text)[1]) : [];
  return (inMessage.length ? inMessage : numberOfMeaning(text)).map((number) => {
    const [name, ops, overloads, isIndirect, isUnswept, safeties] = NAMES.meanings[number];
    return { name, ops: new Set(ops), overloads, isIndirect, isUnswept, safeties };
  });
}

// The overloads that the text names, whether or not the index knows them.
function overloadsIn(query) {
  const found = oneLine(query).matchAll(new RegExp(NAMES.qualifiedOp, "gi"));
  const names = Array.from(found, ([, name]) => name);
  return unique([...names, `aten::${query.trim()}`]);
}

// As `KnownIssues.quoted_in`. `isTraced` says that the frames rule out other causes of the message.
function obstacleIn(query) {
  const has = (pattern) => regex(pattern).test(oneLine(query));
  const isName = !/ .* /.test(oneLine(query)) && numberOfMeaning(query).length > 0;
  for (const obstacle of isName ? [] : DATA.obstacles) {
    const signs = obstacle.signs.filter((sign) => sign.every(has));
    if (signs.length) return { ...obstacle, isTraced: signs.some(([, frames]) => frames) };
  }
}

// As `Pitfall.is_named`, for names that are not ops, such as `checkpoint`.
const pitfallsNamed = (name) =>
  DATA.obstacles.filter(
    ({ names }) => names && regex(`^(?:[\\w.]*\\.)?(?:${names})(?:\\(.*)?$`).test(oneLine(name)),
  );

function findingsIn(query) {
  if (obstacleIn(query)?.isTraced) return [];
  const text = oneLine(query).toLowerCase();
  const quoted = DATA.findings.filter(
    ({ id, errors }) => id === text || errors.some((part) => text.includes(part.toLowerCase())),
  );
  const ops = quoted.length ? opsInFrame(query) : [];
  const cells = ops.flatMap((op) => TARGETS.flatMap((target) => cellsOn(target, op)));
  return quoted.filter((each) => !ops.length || cells.some(({ causes }) => causes.includes(each)));
}

const wordIn = (query) =>
  oneLine(query)
    .toLowerCase()
    .replace(/^(torch\.)?(func\.)?/, "");

// The check of this name, or those whose explanation has this phrase, such as "per-sample gradients".
function checksIn(query) {
  const all = Object.keys(DATA.aboutChecks);
  const spaced = (text) => text.toLowerCase().replace(/[-\s]+/g, " ");
  const phrase = spaced(oneLine(query));
  if (all.includes(wordIn(query))) return [wordIn(query)];
  if (!/\w{3} \w{3}/.test(phrase) || meaningsOf(query).length) return [];
  return all.filter((check) => spaced(DATA.aboutChecks[check]).includes(phrase));
}
