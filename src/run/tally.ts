// Counts of what went wrong, in words that need no glossary.
import { counted } from "../protocol/format";
import { joinParts } from "./describe";
import type { Incident, IncidentKind } from "./incidents/incident";
import type { RunFinding } from "./run";

const FINDING_NOUNS = { error: "error", warning: "warning", info: "note" };
const INCIDENT_NOUNS: Partial<Record<IncidentKind, string>> = {
  straggler: "slow rank",
  rollback: "rollback",
};

/** "1 error · 2 warnings". Empty for none. */
export function tallyFindings(findings: readonly RunFinding[]): string {
  const nouns = findings.map(({ finding }) => FINDING_NOUNS[finding.severity]);
  return tally(nouns, Object.values(FINDING_NOUNS));
}

/** "2 job failures · 1 slow rank". Empty for none. */
export function tallyIncidents(incidents: readonly Incident[]): string {
  const nouns = incidents.map(({ kind }) => INCIDENT_NOUNS[kind] ?? "job failure");
  return tally(nouns, ["job failure", ...Object.values(INCIDENT_NOUNS)]);
}

function tally(nouns: string[], order: string[]): string {
  return joinParts(
    order.map((noun) => {
      const { length } = nouns.filter((it) => it === noun);
      return length > 0 && counted(length, noun);
    }),
  );
}
