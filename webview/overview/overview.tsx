import { counted } from "../../src/protocol/format";
import type { CheckpointLine, NextSteps, Overview, Tab } from "../../src/run/pages";
import { ChartView, chartKey, stepRange } from "../dashboard/chart";
import { Failure, Finding, NoFindings, Unwatched } from "../findings/cards";
import { Breakable } from "../shared/breakable";
import { Button } from "../shared/controls";
import { Link } from "../shared/link";
import { ToneIcon } from "../shared/notice";
import type { Ask } from "../shared/run-page";
import { RunPlace } from "../shared/run-place";
import { Tooltip } from "../shared/tooltip";

export function OverviewOfRun({ page, ask }: { page: Overview; ask: Ask }) {
  const { run, otherRuns, cause, others, verdict, next, checkpoint, loss, unwatched, caveats } =
    page;
  const open = (tab: Tab) => () => ask({ type: "openTab", tab });
  return (
    <main>
      <header>
        <h1>
          {run.title} <span class="muted">{run.progress}</span>
        </h1>
        {otherRuns > 0 && (
          <p class="place">
            <RunPlace run={run} />
            <Link onClick={() => ask({ type: "command", command: "showRun" })}>
              {counted(otherRuns, "other run")}
            </Link>
          </p>
        )}
      </header>
      {cause && "finding" in cause && <Finding card={cause.finding} ask={ask} isBrief />}
      {cause && "failure" in cause && <Failure card={cause.failure} ask={ask} />}
      {unwatched && <Unwatched {...unwatched} />}
      {!cause && (
        <NoFindings caveats={page} isRunning={run.running} hasOthers={others.length > 0} />
      )}
      {verdict && <Verdict {...verdict} ask={ask} />}
      {!verdict?.offers.length && <Next {...next} hint={verdict ? "" : next.hint} ask={ask} />}
      <div class="facts">
        {others.map(({ severity, text, tab }) => (
          <p key={text} class="entry">
            <ToneIcon tone={severity} label={severity} />
            <Link onClick={open(tab)}>{text}</Link>
          </p>
        ))}
        {caveats.length > 0 && (
          <p class="entry">
            <span class="codicon codicon-eye-closed" aria-hidden="true" />
            <Link onClick={open("findings")}>Part of this run was not checked</Link>
          </p>
        )}
        {checkpoint && <Checkpoint {...checkpoint} ask={ask} />}
      </div>
      {loss && (
        <ChartView
          key={chartKey(run, loss.chart)}
          chart={{ ...loss.chart, title: run.rank ? `Loss, ${run.rank}` : "Loss" }}
          backdrop={{ marks: loss.marks, steps: stepRange([loss.chart], loss.marks) }}
          showSteps
        />
      )}
      <nav class="actions" aria-label="Run page">
        <Link onClick={open("curves")}>Curves</Link>
        <Link onClick={open("findings")}>Findings</Link>
        <Link onClick={open("timeline")}>Timeline</Link>
        <Link onClick={open("profile")}>Profile</Link>
      </nav>
      <Tooltip />
    </main>
  );
}

function Next({ hint, actions, ask }: NextSteps & { ask: Ask }) {
  if (actions.length === 0) return null;
  return (
    <section class="next" aria-label="What to do next">
      {hint && <p class="muted">{hint}</p>}
      {actions.map(({ label, command }, index) => (
        <Button
          key={command}
          appearance={index === 0 && hint ? "primary" : "secondary"}
          onClick={() => ask({ type: "command", command })}
        >
          {label}
        </Button>
      ))}
    </section>
  );
}

function Verdict({ id, message, offers, ask }: NonNullable<Overview["verdict"]> & { ask: Ask }) {
  return (
    <section class="next" aria-label="What If">
      <p>
        <strong>What If:</strong> {message}
      </p>
      {offers.map((label, offer) => (
        <Button
          key={label}
          appearance={offer === 0 ? "primary" : "secondary"}
          onClick={() => ask({ type: "takeOffer", verdict: id, offer })}
        >
          {label}
        </Button>
      ))}
    </section>
  );
}

function Checkpoint({ link, isClean, note, ask }: CheckpointLine & { ask: Ask }) {
  const label = isClean
    ? "Last clean checkpoint"
    : link
      ? "Last save with no error"
      : "Checkpoints";
  return (
    <p class="entry checkpoint">
      <span class="codicon codicon-save" aria-hidden="true" />
      <span>
        {label}:{" "}
        {link && (
          <Link onClick={() => ask(link.target)}>
            <Breakable text={link.label} />
          </Link>
        )}{" "}
        <span class="muted note">{note}</span>
      </span>
    </p>
  );
}
