/**
 * Sorts as people count, `layers.2` before `layers.10`, and keeps the names under one prefix
 * together. `Intl.Collator` would take seconds over 200,000 names.
 */
export function sortedByName<Item>(items: readonly Item[], nameOf: (item: Item) => string): Item[] {
  return items
    .map((item) => ({ item, key: sortKey(nameOf(item)) }))
    .sort((a, b) => (a.key < b.key ? -1 : a.key > b.key ? 1 : 0))
    .map(({ item }) => item);
}

/** A number sorts by its length first, and a dot before any other character. */
function sortKey(name: string): string {
  return name
    .toLowerCase()
    .replace(/\d+|\./g, (part) =>
      part === "." ? "\0" : `0${String.fromCharCode(part.length)}${part}`,
    );
}

export function sortedNames(names: readonly string[]): string[] {
  return sortedByName(names, (name) => name);
}
