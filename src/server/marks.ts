// What a run has to say about lines of source. The extension sends these to the server, since it
// alone knows which run the user is looking at.
import { resolve } from "node:path";
import { describeOrigin } from "../run/describe";
import { type Layer, LayerTree } from "../run/layers";
import type { ProcessState } from "../run/process";
import { findingsOf, leadingRank, startTime } from "../run/run";
import { hintFor, hoverFor, worstFirst } from "./layer-text";

/** The notification that carries `RunMarks`. */
export const SHOW_RUN = "ulpscope/showRun";

export interface Place {
  file: string;
  /** From 1, in the file as it was at `startedAt`. */
  line: number;
  /** When the trainer started, in Unix seconds. */
  startedAt: number;
  /** Of the file as it ran. Null if it was edited as the run began, and absent if not recorded. */
  sha256?: string | null;
}

export interface LayerName {
  model: string;
  module: string;
}

/** All the layers that one line defines or calls, summed up by the worst. */
export interface LayerMark extends Place {
  worst: LayerName;
  defines: boolean;
  hint: string;
  /** Markdown. */
  hover: string;
}

export interface FindingMark extends Place {
  kind: string;
  severity: "error" | "warning" | "info";
  message: string;
}

export interface RunMarks {
  layers: LayerMark[];
  findings: FindingMark[];
}

export function marksOf(
  processes: readonly ProcessState[],
  layersOf = (process: ProcessState) => new LayerTree(process),
): RunMarks {
  const leading = leadingRank(processes);
  return {
    layers: leading ? layerMarks(leading, layersOf(leading)) : [],
    findings: findingMarks(processes),
  };
}

/** Changes whenever `marksOf` would give something else, and not on every step. */
export function revisionOf(processes: readonly ProcessState[]): string {
  const leading = leadingRank(processes)?.id;
  const revisions = processes.map((it) => [it.id, it.layerRevision, it.sources.size]);
  return JSON.stringify([leading, revisions]);
}

function placeOf(process: ProcessState, { file, line }: Partial<Place>): Place | undefined {
  if (!file || !line) return undefined;
  const path = resolve(process.start?.cwd ?? "", file);
  const hashed = [file, path].find((it) => process.sources.has(it));
  const sha256 = hashed && (process.sources.get(hashed) ?? null);
  return { file: path, line, startedAt: startTime(process), sha256 };
}

function layerMarks(process: ProcessState, tree: LayerTree): LayerMark[] {
  const lines = new Map<string, { place: Place; layers: Set<Layer>; defines: boolean }>();
  const add = (layer: Layer, where: Partial<Place>, defines: boolean) => {
    const place = placeOf(process, where);
    if (!place) return;
    const key = `${place.line}:${place.file}`;
    const line = lines.get(key) ?? { place, layers: new Set(), defines };
    line.layers.add(layer);
    line.defines ||= defines;
    lines.set(key, line);
  };
  for (const { model, layers } of process.models.values()) {
    for (const definition of layers) {
      const layer = tree.named({ model, module: definition.module });
      if (!layer?.measures || hintFor(layer, 1) === "") continue;
      add(layer, definition, true);
      add(layer, layer.measures, false);
    }
  }
  return [...lines.values()].flatMap(({ place, layers, defines }) => {
    const ranked = worstFirst([...layers]);
    const [worst] = ranked;
    if (!worst) return [];
    const text = { hint: hintFor(worst, ranked.length), hover: hoverFor(worst, ranked.slice(1)) };
    return { ...place, defines, worst: { model: worst.model, module: worst.module }, ...text };
  });
}

function findingMarks(processes: readonly ProcessState[]): FindingMark[] {
  const marks = new Map<string, FindingMark>();
  const endOfReporter = new Map<string, number>();
  for (const { finding, process } of findingsOf(processes)) {
    const place = placeOf(process, finding);
    const { kind, severity, module, message, fix } = finding;
    const key = JSON.stringify([kind, module, place?.file, place?.line]);
    // Every rank may report the same fault, and the first to see it stands for them. A restart
    // that sees it again takes over, as only it is sure to have run today's text.
    if (!place || place.startedAt <= (endOfReporter.get(key) ?? -Infinity)) continue;
    endOfReporter.set(key, process.latestTime);
    const origin = describeOrigin(finding, process);
    const text = `${message}${origin && ` (${origin})`}\nFix: ${fix}`;
    marks.set(key, { ...place, kind, severity, message: text });
  }
  return [...marks.values()];
}
