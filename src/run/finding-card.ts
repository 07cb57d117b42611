import { describeFinding, describeOrigin, describeRepeats, fileName } from "./describe";
import type { FindingCard } from "./pages";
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
    source: file && fileName(file) + (line === undefined ? "" : `:${line}`),
    hasLayer,
  };
}
