// What differs in two runs' models, dtypes and source files.
import type { EventOf, LayerMeasures } from "../../protocol/events";
import { counted, shortDtype } from "../../protocol/format";
import type { ProcessState } from "../process";
import { layerPairs, sharedAudits } from "./layers";
import { byLayers, type Difference } from "./settings";
import type { Lane } from "./side";
import { TOLERANCES, type Tolerance } from "./steps";

type Layers = EventOf<"model">["layers"];

/** Undefined if the same layers hold as many parameters. A class may change, as for fp8. */
export function describeOtherModel(a: Lane, b: Lane): string | undefined {
  const [ours, theirs] = [sizesOf(a.latest), sizesOf(b.latest)];
  if (ours.size === 0 || theirs.size === 0) return undefined;
  const name = [...ours.keys(), ...theirs.keys()].find((it) => ours.get(it) !== theirs.get(it));
  if (name === undefined) return undefined;
  const total = (sizes: Map<string, number>) => [...sizes.values()].reduce((sum, it) => sum + it);
  const has = (size?: number) => (size === undefined ? "none" : size.toLocaleString("en-US"));
  return `A has ${counted(total(ours), "parameter")} and B has ${has(total(theirs))}. The first layer that differs is ${name || "the model itself"}, with ${has(ours.get(name))} in A and ${has(theirs.get(name))} in B.`;
}

function sizesOf(process: ProcessState): Map<string, number> {
  const sizes = new Map<string, number>();
  for (const { module, parameterCount } of layersOf(process)) {
    if (parameterCount > 0) sizes.set(module, (sizes.get(module) ?? 0) + parameterCount);
  }
  return sizes;
}

function layersOf({ models }: ProcessState): Layers {
  return [...models.values()].flatMap(({ layers }) => layers);
}

export function classDifferences(a: Lane, b: Lane): Difference[] {
  const classesOf = ({ latest }: Lane) =>
    new Map(layersOf(latest).map((it) => [it.module, it.class]));
  const others = classesOf(b);
  const found = [...classesOf(a)].flatMap(([module, own]): Difference[] => {
    const other = others.get(module) ?? own;
    return other === own ? [] : [{ kind: "model", name: "class", module, a: own, b: other }];
  });
  return byLayers(found, "model");
}

const DTYPES: [string, (layer: LayerMeasures) => string | undefined][] = [
  ["arithmetic", ({ recipe, compute }) => recipe ?? compute],
  ["weights", ({ parameters }) => parameters[0]?.dtype],
];

/** At the first audit that they share and then at the last, or else at each one's first. */
export function dtypeDifferences(a: Lane, b: Lane): Difference[] {
  const at = (stepA = -1, stepB = stepA) => {
    const found = layerPairs(a.record, b.record, stepA, stepB).flatMap((pair) =>
      DTYPES.flatMap(([name, dtypeOf]): Difference[] => {
        const [x, y] = [dtypeOf(pair.a), dtypeOf(pair.b)];
        if (!x || !y || x === y) return [];
        return [{ kind: "dtype", name, module: pair.a.module, a: shortDtype(x), b: shortDtype(y) }];
      }),
    );
    return byLayers(found, "dtype");
  };
  const shared = sharedAudits(a.record, b.record);
  if (shared.length === 0) return at(...[a, b].map(({ record }) => [...record.audits.keys()][0]));
  const early = at(shared[0]);
  const step = shared.at(-1);
  return early.length > 0 ? early : at(step).map((it) => ({ ...it, step, since: shared[0] }));
}

/** That of the coarsest dtype in either run. Undefined if one recorded none. */
export function toleranceOf(...lanes: Lane[]): Tolerance | undefined {
  const names = lanes.map(({ record }) => {
    const steps = [...record.audits.keys()];
    const audits = [...new Set([steps[0], steps.at(-1)])].flatMap((it) => record.auditAt(it ?? -1));
    const flags = record.settings.flatMap((it) => Object.entries(it.flags ?? {}));
    return [
      ...audits.flatMap(({ layers }) => layers.map((it) => (it.recipe ? "float8" : it.compute))),
      ...audits.flatMap(({ layers }) => layers.map((it) => it.parameters[0]?.dtype)),
      ...flags.map(([name, value]) => {
        if (value === "tf32" || (name.endsWith("allow_tf32") && value)) return "tfloat32";
        return /^autocast$|: dtype$/.test(name) ? String(value) : undefined;
      }),
    ].filter((it) => it !== undefined);
  });
  if (names.some((it) => it.length === 0)) return undefined;
  const all = [...new Set(names.flat())];
  return (
    TOLERANCES.find(({ dtype }) => all.some((it) => it.startsWith(dtype))) ?? TOLERANCES.at(-1)
  );
}

/** Files pair by their place in the project or in an installed package, and the scripts anyway. */
export function sourceDifferences(a: Lane, b: Lane): Difference[] {
  const others = sourcesOf(b.latest);
  return [...sourcesOf(a.latest)].flatMap(([key, own]): Difference[] => {
    const other = others.get(key);
    if (!other || (own.hash && own.hash === other.hash)) return [];
    const name = own.name === other.name ? own.name : `${own.name} and ${other.name}`;
    const shown = (hash?: string) => hash?.slice(0, 8) ?? "edited after the launch";
    return [{ kind: "source", name, a: shown(own.hash), b: shown(other.hash) }];
  });
}

function sourcesOf({ sources, start }: ProcessState) {
  const slashed = (path = "") => path.replaceAll("\\", "/");
  const script = slashed(start?.script);
  const roots = [script.replace(/[^/]*$/, ""), `${slashed(start?.cwd)}/`];
  return new Map(
    [...sources].map(([file, hash]) => {
      const path = slashed(file);
      const root = roots.find((it) => it.length > 1 && path.startsWith(it)) ?? "";
      const name = /.*\/(?:site|dist)-packages\/(.*)/.exec(path)?.[1] ?? path.slice(root.length);
      return [path === script ? "" : name, { name, hash }];
    }),
  );
}
