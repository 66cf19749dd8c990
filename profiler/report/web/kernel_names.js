// Kernels' names run to hundreds of characters, and many differ only near their end.

const WHOLE_NAME = 56;
const NAME_HEAD = 32;
const TELLING_NAME = 12;
const MOST_DIFFERENCES = 6;

/** Without its return type and its namespaces. */
const bareName = (name) => name.replace(/^void |^std::enable_if<.*?>::type |(\(anonymous namespace\)|\w+)::/g, "");
const wordsOf = (name) => (bareName(name).match(/\w+/g) ?? []).flatMap((word) => (word.length > NAME_HEAD ? word.match(/[A-Z]*[a-z\d]+|[A-Z]+/g) ?? word : word));

/** The function's name. A short one, such as CUTLASS's Kernel2, says nothing without what follows. */
function headOf(name) {
  const own = name.split(/[<(]/)[0];
  return name.length > WHOLE_NAME ? `${(own.length < TELLING_NAME ? name : own).slice(0, NAME_HEAD)}…` : name;
}

/** A map from each name to its beginning, followed by the words that tell it from the others that begin alike. */
function shortNames(names) {
  const labels = new Map(names.map((name) => [name, name.length > WHOLE_NAME ? headOf(bareName(name)) : name]));
  for (let round = 0; round < MOST_DIFFERENCES; round++) {
    for (const alike of Map.groupBy(labels.keys(), (name) => labels.get(name)).values()) {
      const words = alike.length > 1 ? alike.map(wordsOf) : [];
      const at = words[0]?.findIndex((word, index) => words.some((other) => other[index] !== word)) ?? -1;
      if (at >= 0) alike.forEach((name, index) => labels.set(name, `${labels.get(name)}${(words[index][at] ?? "").slice(0, NAME_HEAD)}…`));
    }
  }
  return labels;
}
