// What differs in two runs' versions, flags and layer settings, and from which step.
import type { EventOf } from "../../protocol/events";
import { counted } from "../../protocol/format";
import type { Lane } from "./side";

export interface Difference {
  kind: "version" | "dtype" | "flag" | "layer" | "model" | "source";
  name: string;
  a: string;
  b: string;
  /** Where it was first seen, if that was not at the start. */
  step?: number;
  /** It may have begun on any step from this one on. */
  since?: number;
  /** The layer, if it concerns just one. */
  module?: string;
}

/** The probe's word for a counter or a schedule, which it follows no further. */
const VARIES = "varies";

interface Setting extends Pick<Difference, "kind" | "name" | "module"> {
  values: { value: string; step: number; since?: number }[];
}

/** Only what both recorded is compared, over the steps from `first` to `last`. */
export function settingDifferences(a: Lane, b: Lane, first: number, last: number): Difference[] {
  const others = settingsOf(b);
  const found = [...settingsOf(a)].flatMap(([key, { values, ...setting }]) => {
    const other = others.get(key)?.values;
    if (!other) return [];
    const [ours, theirs] = [during(values, first, last), during(other, first, last)];
    // Audits fall on other steps in each run, so the values are compared and not their steps.
    const isVarying = [...values, ...other].some(({ value }) => value === VARIES);
    if (isVarying && ours[0]?.step !== theirs[0]?.step) return [];
    for (let at = 0; at < (isVarying ? 1 : Math.max(ours.length, theirs.length)); at++) {
      const [x, y] = [ours[at] ?? ours.at(-1), theirs[at] ?? theirs.at(-1)];
      if (!x || !y || x.value === y.value || [x.value, y.value].includes(VARIES)) continue;
      const changes = at === 0 ? [] : [ours[at], theirs[at]].filter((it) => it !== undefined);
      const { step, since = step } = changes.sort((p, q) => p.step - q.step)[0] ?? {};
      return { ...setting, a: x.value, b: y.value, step, since };
    }
    return [];
  });
  return [...found.filter(({ kind }) => kind !== "layer"), ...byLayers(found, "layer")];
}

/** Joins the differences of one kind that only differ in their layer. */
export function byLayers(found: Difference[], kind: Difference["kind"]): Difference[] {
  const groups = new Map<string, Difference[]>();
  for (const it of found.filter((each) => each.kind === kind)) {
    const key = JSON.stringify([it.name, it.a, it.b, it.step]);
    groups.set(key, groups.get(key) ?? []);
    groups.get(key)?.push(it);
  }
  return [...groups.values()].map((group) => {
    const [first] = group as [Difference];
    const more = group.length > 1 ? ` and ${counted(group.length - 1, "more layer")}` : "";
    const name = `${first.name} of ${first.module || "the model"}${more}`;
    return { ...first, name, module: more ? undefined : first.module };
  });
}

/** The value that was in force at `first`, and each later one that may have begun by `last`. */
function during(values: Setting["values"], first: number, last: number): Setting["values"] {
  const from = Math.max(
    0,
    values.findLastIndex(({ step }) => step <= first),
  );
  return values.slice(from).filter((it, index) => index === 0 || (it.since ?? it.step) <= last);
}

function settingsOf({ attempts, record }: Lane): Map<string, Setting> {
  const settings = new Map<string, Setting>();
  const add = (
    kind: Setting["kind"],
    values: Record<string, unknown> | undefined,
    { step, since }: { step: number; since?: number },
    layer?: NonNullable<EventOf<"settings">["layers"]>[number],
  ) => {
    for (const [name, raw] of Object.entries(values ?? {})) {
      const key = JSON.stringify([kind, name, layer?.model, layer?.module]);
      const isDtype = kind === "flag" && /^autocast$|: dtype$/.test(name);
      const setting: Setting = settings.get(key) ?? {
        kind: isDtype ? "dtype" : kind,
        name: kind === "flag" && name === "arguments" ? "hash of the script's arguments" : name,
        module: layer?.module,
        values: [],
      };
      const value = String(raw);
      if (setting.values.at(-1)?.value !== value) setting.values.push({ value, step, since });
      settings.set(key, setting);
    }
  };
  for (const { start, worldSize, metrics } of attempts) {
    const when = { step: metrics.table.steps[0] ?? Infinity };
    add("version", start?.versions, when);
    add("flag", { ranks: worldSize, ...(start && { host: start.host }) }, when);
  }
  for (const event of record.settings) {
    add("version", event.versions, event);
    add("flag", event.flags, event);
    for (const layer of event.layers ?? []) add("layer", layer.values, event, layer);
  }
  return settings;
}
