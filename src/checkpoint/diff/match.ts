interface Named {
  name: string;
}

/** What DDP, torch.compile, Lightning and hand-written saves put before a parameter's name. */
const WRAPPERS = /^((module|_orig_mod|model|net|transformer|(model_)?state_dict|model_state)\.)+/;
const INNER_WRAPPERS = /\.(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)(?=\.)/g;

const bare = (name: string) =>
  name
    .replace(WRAPPERS, "")
    .replace(INNER_WRAPPERS, "")
    .replace(/^(optimizer_state_dict|optimizer_states\.0|optim|opt)\./, "optimizer.");

/** Pairs by name. Those left over are paired without their wrappers, where that is unambiguous. */
export function matchNames<A extends Named, B extends Named>(as: A[], bs: B[]): Map<A, B> {
  const pairs = new Map<A, B>();
  for (const keyOf of [(name: string) => name, bare]) {
    const taken = new Set(pairs.values());
    const left = uniqueBy(
      as.filter((a) => !pairs.has(a)),
      keyOf,
    );
    const right = uniqueBy(
      bs.filter((b) => !taken.has(b)),
      keyOf,
    );
    for (const [key, a] of left) {
      const b = right.get(key);
      if (a && b) pairs.set(a, b);
    }
  }
  return pairs;
}

function uniqueBy<Item extends Named>(items: Item[], keyOf: (name: string) => string) {
  const byKey = new Map<string, Item | undefined>();
  for (const item of items) {
    const key = keyOf(item.name);
    byKey.set(key, byKey.has(key) ? undefined : item);
  }
  return byKey;
}
