// What happened to one rank, over all its attempts. Times are on the run's clock.
import { counted } from "../../protocol/format";
import { describeFinding, describeLane, fileName } from "../describe";
import { formatDuration } from "../duration";
import { groupBy, type RunClock } from "../incidents/attempts";
import { describeIncident, describePhase } from "../incidents/describe";
import { fateOf, openStallOf } from "../incidents/fate";
import { nonFiniteStretches } from "../incidents/goodput";
import type { Incident, Loss, Place } from "../incidents/incident";
import type { Story } from "../incidents/story";
import { describeSupervision } from "../incidents/supervision";
import type { ProcessState } from "../process";
import type { Lane, Mark, Span, Target } from "./model";

const LOSS_TEXTS = {
  down: "down",
  redone: "steps that had to be done again",
  nonFinite: "steps with NaN or Inf",
};

/** The processes of each lane, oldest first. A controller that only supervises comes last. */
export function lanesOf({ replicas, controllers }: Story): ProcessState[][] {
  const members = replicas.flatMap((attempts) => attempts.flatMap(({ processes }) => processes));
  const byName = new Intl.Collator("en", { numeric: true });
  const ranks = groupBy(members, ({ lane }) => lane).sort(
    ([a], [b]) =>
      byName.compare(a?.replica ?? "", b?.replica ?? "") || (a?.rank ?? 0) - (b?.rank ?? 0),
  );
  return [...ranks, ...controllers.map((it) => [it])];
}

export function laneOf(processes: ProcessState[], { incidents, controllers, clock }: Story): Lane {
  const [first] = processes as [ProcessState];
  const isController = controllers.includes(first);
  const losses = incidents
    .flatMap((incident) => incident.losses)
    .filter(({ process }) => !isController && process.replica === first.replica);
  const own = incidents.filter(({ process }) => processes.includes(process));
  const lost = (reason: Loss["reason"]) => losses.filter((loss) => loss.reason === reason);
  return {
    label: isController ? "controller" : describeLane(first),
    spans: [
      ...lost("down").map((loss) => lossSpan(loss, "down")),
      ...processes.flatMap((process) => lifeSpans(process, clock)),
      ...processes.flatMap((process) => nonFiniteSpans(process, clock)),
      ...lost("redone").map((loss) => lossSpan(loss, "redone")),
      ...own.flatMap(lagSpan),
      ...processes.flatMap((process) => waitSpans(process, clock)),
    ],
    marks: [
      ...own.map(incidentMark),
      ...processes.flatMap((process) => {
        const isCause = own.some((it) => it.process === process && it.kind !== "straggler");
        const marks = [...(isCause ? [] : endingMarks(process)), ...eventMarks(process)];
        return marks.map((mark) => ({ ...mark, time: clock.at(process, mark.time) }));
      }),
    ],
  };
}

export function lineTarget({ file, line }: Place): Target | undefined {
  return file === undefined ? undefined : { type: "openLine", file, line };
}

function lossSpan({ from, to }: Loss, kind: keyof typeof LOSS_TEXTS): Span {
  return { kind, from, to, text: `${LOSS_TEXTS[kind]}: ${formatDuration(to - from)}` };
}

/** Weights that the last step left with NaN hold it for as long as the process lives. */
function nonFiniteSpans(process: ProcessState, clock: RunClock): Span[] {
  const lastStepAt = clock.at(process, process.metrics.table.times.at(-1) ?? 0);
  return nonFiniteStretches(process, clock).map((stretch) => {
    const span = lossSpan(stretch, "nonFinite");
    const lasts = stretch.isLost && stretch.to === lastStepAt;
    return lasts ? { ...span, to: clock.lastHeard(process) } : span;
  });
}

function lagSpan({ kind, losses: [loss], cause }: Incident): Span[] {
  return kind === "straggler" && loss
    ? [{ kind: "stalled", from: loss.from, to: loss.to, text: cause }]
    : [];
}

function lifeSpans(process: ProcessState, clock: RunClock): Span[] {
  const { steps, times } = process.metrics.table;
  const [start, end] = [clock.startOf(process), clock.lastHeard(process)];
  const firstStep = times[0] === undefined ? end : clock.at(process, times[0]);
  const where = process.start ? ` on ${process.start.host}, pid ${process.start.pid}` : "";
  const before = steps.length > 0 ? "start-up" : "ran, with no step";
  const text = `${before}${where}: ${formatDuration(firstStep - start)}`;
  const spans: Span[] = [{ kind: "startUp", from: start, to: firstStep, text }];
  if (steps.length === 0) return spans;
  const trained = `steps ${steps[0]} to ${steps.at(-1)}${where}: ${formatDuration(end - firstStep)}`;
  return [...spans, { kind: "training", from: firstStep, to: end, text: trained }];
}

function waitSpans(process: ProcessState, clock: RunClock): Span[] {
  const holds = process.holds.map(({ stop, until = process.latestTime }): Span => {
    const text = `paused in the debugger on step ${stop.step}: ${formatDuration(until - stop.time)}`;
    return { kind: "held", from: clock.at(process, stop.time), to: clock.at(process, until), text };
  });
  const firstStepAt = clock.at(process, process.metrics.table.times[0] ?? Infinity);
  const stalls = process.stalls.flatMap((reported): Span[] => {
    const { time, seconds, phase, excused, waiting, file, line, step } = reported.ended
      ? reported
      : (openStallOf(process) ?? reported);
    const to = clock.at(process, time);
    const from = to - seconds;
    // Start-up and the debugger's stops have spans of their own.
    const isDrawn = from < firstStepAt || holds.some((it) => it.from < to && from < it.to);
    if (excused && isDrawn) return [];
    const what = excused ? "was busy" : waiting ? "waited for other ranks" : "stood still";
    const where = file === undefined ? "" : `, at ${fileName(file)}:${line}`;
    const text = `${what} for ${formatDuration(seconds)} on step ${step} (${describePhase(phase)})${where}`;
    return [{ kind: excused ? "busy" : "stalled", from, to, text }];
  });
  return [...stalls, ...holds];
}

function incidentMark(incident: Incident): Mark {
  const text = `${describeIncident(incident)}\n${incident.cause}`;
  return { kind: "incident", time: incident.time, text, target: lineTarget(incident) };
}

function endingMarks(process: ProcessState): Mark[] {
  const fate = fateOf(process, false);
  return fate
    ? [{ kind: "consequence", time: fate.time, text: fate.text, target: lineTarget(fate) }]
    : [];
}

/** On the process's own clock. */
function eventMarks(process: ProcessState): Mark[] {
  const { table } = process.metrics;
  const checkpoint = (path?: string): Target | undefined =>
    path === undefined ? undefined : { type: "openCheckpoint", path };
  const marksOf = <Event extends { time: number }>(
    kind: Mark["kind"],
    events: readonly Event[],
    describe: (event: Event) => [text: string, target?: Target],
  ) =>
    events.map((event): Mark => {
      const [text, target] = describe(event);
      return { kind, time: event.time, text, target };
    });

  const seen = [...process.findings.values()].filter((it) => it.finding.severity !== "info");
  const faults = seen.filter(({ finding }) => finding.fromRank === undefined);
  const echoes = seen.filter(({ finding }) => finding.fromRank !== undefined);
  const saves = process.checkpoints.filter(({ action }) => action === "save");
  const restores = process.restores.map((it) => ({ ...it, time: it.loadedAt }));
  const skips = [...table.skipped]
    .sort((a, b) => a - b)
    .map((row) => ({ row, time: table.times[row] as number }));
  return [
    ...marksOf("finding", faults, ({ finding }) => [
      `${describeFinding(finding)}\n${finding.message}`,
      { type: "openFinding", finding: { process: process.id, id: finding.id } },
    ]),
    ...marksOf("consequence", echoes, ({ finding }) => [finding.message]),
    ...marksOf("save", saves, ({ path, step }) => [
      `saved ${fileName(path)} after ${counted(step, "step")}`,
      checkpoint(path),
    ]),
    ...marksOf("restore", restores, ({ source, step, path, peer }) => {
      if (source === "peer")
        return [
          `${step ? "copied its state" : "took its first weights"} from replica ${peer}, at step ${step}`,
        ];
      const from = step === undefined ? "" : `, and went on from step ${step}`;
      return [`loaded ${path === undefined ? "a state" : fileName(path)}${from}`, checkpoint(path)];
    }),
    ...marksOf("action", process.actions, ({ message, step, action, path }) => [
      `step ${step}: ${message}`,
      action === "save" ? checkpoint(path) : undefined,
    ]),
    ...marksOf("signal", process.signals, (it) => [
      `handled ${it.signal} on step ${it.step}`,
      lineTarget(it),
    ]),
    ...marksOf("quorum", process.quorums, ({ quorum, members, step }) => [
      `quorum ${quorum} at step ${step}: ${counted(members.length, "replica")}${members.length <= 8 ? ` (${members.join(", ")})` : ""}`,
    ]),
    ...marksOf("consequence", process.failedCommits, ({ step, error }) => [
      `could not commit step ${step}${error ? `\n${error}` : ""}`,
    ]),
    ...marksOf("consequence", process.supervisions, (it) => [describeSupervision(it)]),
    ...marksOf("skipped", skips, ({ row }) => [`the scaler skipped step ${table.steps[row]}`]),
  ];
}
