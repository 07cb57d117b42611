import { join } from "node:path";
import { finding } from "../../checkpoint/audit/finding";
import { type Audited, inOrderOfSaving } from "../../checkpoint/audit/series";
import { stepInPath } from "../../checkpoint/step";
import { Failure } from "../../failure";
import type { Location } from "../tensors/location";
import { runJob } from "../tensors/run-job";
import { type Scan, scanCheckpoint, type WorkOptions } from "./scan";
import { stampOf } from "./stamp";

export interface AuditSettings {
  dtype?: string;
  step?: number;
  model?: Location;
}

/** For a scan that has its statistics. */
export function auditScan(
  location: Location,
  scan: Scan,
  settings: AuditSettings,
  { signal, dist }: WorkOptions,
) {
  const input = { ...settings, location, seen: scan.header, statistics: scan.statistics };
  return runJob("audit", input, { signal, dist });
}

export async function auditCheckpoint(
  location: Location,
  settings: AuditSettings,
  options: WorkOptions,
): Promise<Audited> {
  const scan = await scanCheckpoint(location, { ...options, stats: true });
  const path = "path" in location ? location.path : location.name;
  const step = settings.step ?? scan.header.step;
  const findings = await auditScan(location, scan, settings, options);
  return { path, step, findings: findings.map((it) => ({ ...it, file: path, step })) };
}

/** The checkpoints in and under a folder, by name. A checkpoint's path gives just itself. */
export async function findCheckpoints(path: string, { signal, dist }: WorkOptions = {}) {
  const found = await runJob("find", { path }, { signal, dist });
  return found.map((relative) => (relative === "." ? path : join(path, relative)));
}

/** Oldest first. One that cannot be read gets a finding, and does not stop the others. */
export async function auditSeries(paths: string[], settings: AuditSettings, options: WorkOptions) {
  const series = [];
  for (const [index, path] of paths.entries()) {
    const onProgress = (fraction: number) =>
      options.onProgress?.((index + fraction) / paths.length);
    const audited = await auditCheckpoint({ path }, settings, { ...options, onProgress }).catch(
      (error) => unreadable(path, error),
    );
    series.push({ ...audited, modified: (await stampOf(path))?.modified ?? 0 });
  }
  return inOrderOfSaving(series);
}

function unreadable(path: string, error: unknown): Audited {
  if (!(error instanceof Failure) || error.code === "cancelled") throw error;
  const step = stepInPath(path);
  const fix = "Do not resume from it as it is.";
  const unread = finding({ kind: error.code, severity: "error", message: error.message, fix });
  return { path, step, findings: [{ ...unread, file: path, step }] };
}
