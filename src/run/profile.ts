// A precision profile in words and as a tree, the same in the terminal, the editor and the report.
import type { LayerName } from "../protocol/debug-wire";
import { counted, formatShare, shortDtype } from "../protocol/format";
import type { Profile, ProfileLine, SourceLine } from "../protocol/profile";
import type { ProcessState } from "./process";

/** A module with its children, or one source line in a module. */
export interface ProfileNode {
  key: string;
  label: string;
  share: number;
  source?: SourceLine;
  children: ProfileNode[];
}

/** One sentence of a section, with the line that it is about. */
export interface Remark {
  text: string;
  source?: SourceLine;
}

const OUTSIDE = "outside any model";
/** A tensor that keeps more of its update than this is not worth a remark. */
const MOSTLY_KEPT = 0.9;
const LISTED = 8;

export function formatError(error: number): string {
  return Number.isFinite(error) ? formatShare(error) : "not finite";
}

export function lineTitle({ file, line }: SourceLine): string {
  return `${file.split(/[\\/]/).at(-1)}:${line}`;
}

export const isSameLine = (a: SourceLine, b: SourceLine) => a.file === b.file && a.line === b.line;

/** The one to show first: the latest that was asked for, or that blames a line, or else the last. */
export function leadingProfile(profiles: readonly Profile[]): Profile | undefined {
  return (
    profiles.findLast(({ asked }) => asked) ??
    profiles.findLast(({ remedy }) => remedy) ??
    profiles.at(-1)
  );
}

/** Ranks run the same code, so the report shows the first that has profiles, over its restarts. */
export function profilesOfOneRank(processes: readonly ProcessState[]): Profile[] {
  const profiled = processes.filter(({ profiles }) => profiles.length > 0);
  const lane = profiled.toSorted((a, b) => a.rank - b.rank)[0]?.lane;
  return profiled.flatMap((it) => (it.lane === lane ? it.profiles : []));
}

export function describeProfile(profile: Profile): string {
  const replay = profile.replayed ? "This covers the model and its loss, replayed at a stop. " : "";
  return replay + describeError(profile);
}

function describeError({ error, floor, dtypes, remedy, faithful }: Profile): string {
  if (!faithful) {
    return `The rerun did not give the live step's gradients, so the step's error is unknown. In the part that was seen, it is ${formatError(error)}.`;
  }
  if (dtypes.length === 0)
    return "Nothing that was seen on the way to the gradients is below fp32.";
  const size = Number.isFinite(error) ? `${formatShare(error)} off` : "not finite, unlike";
  const formats = dtypes.map(shortDtype).join(" and ");
  const sentences = [
    `The gradients are ${size} those of the same step in fp32.`,
    `With only the matrix products in ${formats}, the error is ${formatError(floor)}.`,
    remedy && `With ${titles(remedy.lines)} in fp32, it is ${formatError(remedy.left)}.`,
  ];
  return sentences.filter(Boolean).join(" ");
}

/** "41% → 1.5%", where the step was run with this line in float32. */
export function describeGain(profile: Profile, line: ProfileLine): string | undefined {
  const { error, remedy } = profile;
  const gain = (left: number) => `${formatError(error)} → ${formatError(left)}`;
  if (remedy?.lines.some((it) => isSameLine(it, line))) {
    const others = remedy.lines.filter((it) => !isSameLine(it, line));
    return `${gain(remedy.left)}${others.length > 0 ? ` with ${titles(others)}` : ""}`;
  }
  return line.errorInFloat32 === undefined ? undefined : gain(line.errorInFloat32);
}

/** Whether float32 on this line was measured to remove a twentieth of the error or more. */
export function isWorthKeeping({ error, remedy }: Profile, line: ProfileLine): boolean {
  const isInRemedy = remedy?.lines.some((it) => isSameLine(it, line));
  return isInRemedy || (line.errorInFloat32 ?? Infinity) < 0.95 * error;
}

/** The layers in which the line runs. Promoting a whole model is no remedy for one line. */
export function layersOfLine({ sites }: Profile, line: SourceLine): LayerName[] {
  return sites.flatMap(({ model, module, ...site }) =>
    model && module && isSameLine(site, line) ? [{ model, module }] : [],
  );
}

/** The text of a line with float32 in place of the 16-bit dtype that it casts to, if it names one. */
export function castInFloat32(text: string, { ops }: ProfileLine): string | undefined {
  const isModelsCast = ops.some((op) => op.startsWith("the cast of"));
  if (isModelsCast || text.includes("autocast")) return undefined;
  const edited = text
    .replace(/\btorch\.(bfloat16|float16|half)\b/g, "torch.float32")
    .replace(/\.(bfloat16|half)\(\)/g, ".float()");
  return edited === text ? undefined : edited;
}

/** Modules and their lines, each level with the largest share first. */
export function profileTree({ sites }: Profile): ProfileNode[] {
  const root: ProfileNode = { key: "", label: "", share: 0, children: [] };
  for (const { file, line, model, module, share } of sites) {
    const path = model === undefined ? [OUTSIDE] : [model, ...(module ? module.split(".") : [])];
    let parent = root;
    for (const label of path) {
      const key = `${parent.key}/${label}`;
      let node = parent.children.find((child) => child.key === key);
      if (!node) {
        node = { key, label, share: 0, children: [] };
        parent.children.push(node);
      }
      node.share += share;
      parent = node;
    }
    const source = { file, line };
    const key = `${parent.key}@${file}:${line}`;
    parent.children.push({ key, label: lineTitle(source), share, source, children: [] });
  }
  return tidy(root.children);
}

/** Sorts, and joins a module that has only one child module with it. */
function tidy(nodes: ProfileNode[]): ProfileNode[] {
  const joined = nodes.map((node) => {
    const children = tidy(node.children);
    const [only] = children;
    const isChain = only && children.length === 1 && !only.source;
    return isChain ? { ...only, label: `${node.label}.${only.label}` } : { ...node, children };
  });
  return joined.sort((a, b) => b.share - a.share);
}

/** What the profile says beside the shares. Empty sections are left out. */
export function profileSections(profile: Profile): { title: string; remarks: Remark[] }[] {
  const sections = {
    "Far off by itself": profile.focus.map(({ name, error, remedy }) => ({
      source: remedy.lines[0],
      text: `${capitalized(name)} is ${formatError(error)} off.${remedied(remedy)}`,
    })),
    "Decisions that differ from fp32's": profile.flips.map((it) => ({
      source: it,
      text: `${it.wrong} of ${counted(it.total, "result")} of ${it.op}, and ${it.floor ?? 0} with only the products rounded.${remedied(it.remedy)}`,
    })),
    "Samples that are far off": profile.samples.map((it) => ({
      source: it,
      text: `${it.wrong} of ${counted(it.total, "sample")} after ${it.op}, the worst by ${formatError(it.worst ?? 0)}.${remedied(it.remedy)}`,
    })),
    "Lasting tensors": profile.state
      .filter(({ kept, drifted }) => kept < MOSTLY_KEPT || drifted)
      .map((it) => ({ source: it, text: describeChange(it) })),
    "Frozen, but changed": profile.frozen.map((it) => ({ source: sourceOf(it), text: it.name })),
    Weights: weightRemarks(profile),
    "Not seen": profile.unseen.map((it) => ({
      source: sourceOf(it),
      text: `${capitalized(it.what)}.`,
    })),
    Notes: notes(profile).map((text) => ({ text })),
  };
  return Object.entries<Remark[]>(sections)
    .filter(([, remarks]) => remarks.length > 0)
    .map(([title, remarks]) => ({ title, remarks: remarks.slice(0, LISTED) }));
}

function describeChange(change: Profile["state"][number]): string {
  const { name = "A tensor", dtype, kept, drifted, carried } = change;
  const subject = `${name} (${shortDtype(dtype)})`;
  if (drifted) return `${subject}: ${formatShare(drifted)} of its values moved, and none in fp32.`;
  const rest = carried ? " Another tensor carries the rest." : "";
  return `${subject} kept ${formatShare(Math.max(0, kept))} of its update.${rest}`;
}

function weightRemarks({ weights, withoutGradient, error }: Profile): Remark[] {
  const worst = weights.filter((it) => it.error >= Math.max(0.05, 3 * error)).slice(0, 4);
  const remarks = worst.map((it) => `The gradient of ${it.name} is ${formatError(it.error)} off.`);
  if (withoutGradient.length > 0)
    remarks.push(`No gradient reached ${withoutGradient.join(", ")}.`);
  return remarks.map((text) => ({ text }));
}

function notes({ rough, exceededPeak }: Profile): string[] {
  return [
    rough && "The shares are rough, as the error is far from a sum of small roundings.",
    exceededPeak && "This profile took more memory than training itself had used.",
  ].filter((note) => typeof note === "string");
}

function sourceOf({ file, line }: Partial<SourceLine>): SourceLine | undefined {
  return file === undefined || line === undefined ? undefined : { file, line };
}

function capitalized(text: string): string {
  return `${text.charAt(0).toUpperCase()}${text.slice(1)}`;
}

function remedied(remedy: Profile["remedy"]): string {
  return remedy ? ` With ${titles(remedy.lines)} in fp32: ${formatError(remedy.left)}.` : "";
}

function titles(lines: SourceLine[]): string {
  return lines.map(lineTitle).join(", ");
}
