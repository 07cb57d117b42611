import type { RunHeading } from "../../src/run/pages";

/** The icon keeps a folder called "healthy" from reading as the run's state. */
export function RunPlace({ run }: { run: RunHeading }) {
  return (
    <span class="muted run-place" title={run.key}>
      <span class="codicon codicon-folder" role="img" aria-label="Recorded in" /> {run.place}
    </span>
  );
}
