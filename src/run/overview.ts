// The answer to "how is my run?": its first cause, what else went wrong, and what to do next.
import type { Finding } from "../protocol/finding";
import { describeFinding } from "./describe";
import { type Incident, openFailures } from "./incidents/incident";
import type { Story } from "./incidents/story";
import type { NextSteps, Overview } from "./pages";
import type { ProcessState } from "./process";
import { currentRanks, gravestFirst, isError, isFault, type RunFinding, type Status } from "./run";
import { tallyFindings, tallyIncidents } from "./tally";

export interface Troubles {
  cause?: RunFinding | Incident;
  others: Overview["others"];
}

/**
 * The cause is the finding that the run is paused for. Otherwise it is the first error or the
 * failure that ended the job, whichever came first, or else the first warning.
 */
export function troublesOf(
  processes: readonly ProcessState[],
  { incidents, clock }: Story,
  statusOf: (process: ProcessState) => Status,
): Troubles {
  const findings = gravestFirst(processes);
  const held = findings.find(
    ({ finding, process }) =>
      process.stopFinding?.id === finding.id && statusOf(process) === "stopped",
  );
  const error = findings.find(isError);
  const failures = openFailures(incidents);
  // A job that was restarted and failed again is down because of its latest failure.
  const failure = failures.at(-1);
  const foundAt = ({ finding, process }: RunFinding) =>
    clock.at(process, process.findings.get(finding.id)?.time ?? process.latestTime);
  const isFailureFirst = failure && (!error || (!failure.finding && failure.time < foundAt(error)));
  const cause = held ?? (isFailureFirst ? failure : findings.find(isFault));

  const others: Overview["others"] = [];
  if (failure && failure !== cause) {
    others.push({ severity: "error", text: `The job failed: ${failure.cause}`, tab: "timeline" });
  }
  const rest = findings.filter((it) => it !== cause);
  if (rest[0]) {
    const what = rest.length > 1 ? tallyFindings(rest) : nameFinding(rest[0].finding);
    const text = cause ? `Also ${what}` : what.replace(/^./, (first) => first.toUpperCase());
    others.push({ severity: rest[0].finding.severity, text, tab: "findings" });
  }
  const earlier = incidents.filter((it) => it !== failure);
  if (earlier.length > 0) {
    const hasRecovered = !failure && earlier.every(({ recovered }) => recovered);
    const outcome = failure ? " before that" : hasRecovered ? ", and training went on" : "";
    const text = tallyIncidents(earlier) + outcome;
    others.push({ severity: "warning", text, tab: "timeline" });
  }
  // A finding stays in the record after it is cured, so say what was done about it.
  const change = currentRanks(processes)[0]?.actions.findLast(({ action }) =>
    ["promote", "demote"].includes(action),
  );
  if (change?.action === "promote") {
    others.push({
      severity: "info",
      text: `Step ${change.step}: ${change.message}`,
      tab: "timeline",
    });
  }
  return { cause, others };
}

function nameFinding(finding: Finding): string {
  return describeFinding(finding) + (finding.step === undefined ? "" : ` at step ${finding.step}`);
}

export interface Situation {
  status: Status;
  isAttached: boolean;
  /** It is paused for a fault, and not at a breakpoint or on request. */
  isAtFault: boolean;
  cause?: "finding" | "failure";
}

export function nextSteps({ status, isAttached, isAtFault, cause }: Situation): NextSteps {
  const attach = { label: "Attach", command: "attach" } as const;
  const goOn = { label: "Continue", command: "continue" } as const;
  switch (status) {
    case "stopped":
      if (!isAttached) return { hint: "The trainer is waiting for a debugger.", actions: [attach] };
      if (!isAtFault) {
        return { actions: [goOn, { label: "Next Training Step", command: "nextStep" }] };
      }
      return {
        hint: "Would higher precision cure this step?",
        actions: [{ label: "What If…", command: "whatIf" }, goOn],
      };
    case "live":
      if (!isAttached) return { hint: "Attach to stop at the next fault.", actions: [attach] };
      return {
        actions: [
          { label: "Pause", command: "pause" },
          { label: "Detach", command: "detach" },
        ],
      };
    case "silent":
      return { hint: "It has gone quiet. Check that the job is still running.", actions: [attach] };
    case "finished":
    case "killed":
      if (!cause) return { actions: [] };
      // A record holds no values for a crash, so the debugger would have nothing to show.
      if (cause === "failure") {
        return { actions: [{ label: "Open Timeline", command: "openTimeline" }] };
      }
      return {
        hint: "See the ranges recorded on that step.",
        actions: [{ label: "Debug Record", command: "debugRecord" }],
      };
  }
}
