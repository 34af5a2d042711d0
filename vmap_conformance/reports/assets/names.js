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

// The meanings of a name or of a pasted message, each as {name, ops, overloads}.
function meaningsOf(query) {
  const text = query.trim().replace(/\s+/g, " ");
  const inMessage = regex(NAMES.message).test(text) ? numbersInMessage(text) : [];
  return (inMessage.length ? inMessage : numberOfMeaning(text)).map((number) => {
    const [name, ops, overloads] = NAMES.meanings[number];
    return { name, ops: new Set(ops), overloads: overloads.map((i) => OVERLOADS[i].name) };
  });
}
