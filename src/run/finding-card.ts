import { describeFinding, describeOrigin, describeRepeats, fileName } from "./describe";
import { ADVICE } from "./incidents/advice";
import { describeIncident } from "./incidents/describe";
import type { Incident } from "./incidents/incident";
import type { FailureCard, FindingCard, Overview } from "./pages";
import type { RunFinding } from "./run";

export function findingCard({ finding, process }: RunFinding, hasLayer: boolean): FindingCard {
  const { id, severity, message, fix, consequences, file, line } = finding;
  const repeats = describeRepeats(finding);
  return {
    ref: { process: process.id, id },
    severity,
    title: describeFinding(finding),
    origin: describeOrigin(finding, process),
    message,
    fix,
    notes: repeats ? [...consequences, repeats] : consequences,
    source: file && sourceLabel(file, line),
    hasLayer,
  };
}

export function failureCard(incident: Incident): FailureCard {
  const { cause, file, line } = incident;
  const title = describeIncident(incident);
  const card = { title, cause, advice: ADVICE[incident.kind] };
  if (file === undefined) return card;
  const target = { type: "openLine", file, line } as const;
  return { ...card, source: { label: sourceLabel(file, line), target } };
}

export function causeCard(
  cause: RunFinding | Incident,
  hasLayer: (found: RunFinding) => boolean,
): Overview["cause"] {
  return "stages" in cause
    ? { failure: failureCard(cause) }
    : { finding: findingCard(cause, hasLayer(cause)) };
}

function sourceLabel(file: string, line: number | undefined): string {
  return fileName(file) + (line === undefined ? "" : `:${line}`);
}
