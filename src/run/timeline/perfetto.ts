// The run in the Trace Event Format, which ui.perfetto.dev and chrome://tracing open.
import { describeIncident, describeOutcome, STAGE_NAMES } from "../incidents/describe";
import type { Story } from "../incidents/story";
import type { ProcessState } from "../process";
import { curvesOf } from "./curves";
import { laneOf, lanesOf } from "./lane";
import type { Span, SpanKind } from "./model";
import { curveLane, extentOf } from "./timeline";

export interface TraceEvent {
  /** Metadata, a slice, an instant or a counter. */
  ph: "M" | "X" | "i" | "C";
  name: string;
  pid: number;
  tid?: number;
  /** Microseconds since the run's start. */
  ts?: number;
  dur?: number;
  s?: "t";
  args?: Record<string, unknown>;
}

/** Over all ranks. Beyond it, a slice stands for several steps. */
const MOST_STEP_SLICES = 100_000;
const COUNTER_BUCKETS = 20_000;

const SPANS: Record<SpanKind, { track: string; name: string }> = {
  startUp: { track: "process", name: "start-up" },
  training: { track: "process", name: "training" },
  redone: { track: "lost", name: "done again later" },
  nonFinite: { track: "not finite", name: "NaN or Inf" },
  down: { track: "lost", name: "down" },
  stalled: { track: "waits", name: "stalled" },
  busy: { track: "waits", name: "slow, as expected" },
  held: { track: "waits", name: "paused" },
};

/** One process of the trace. Slices that overlap without nesting get threads of their own. */
class TraceProcess {
  private readonly threads = new Map<string, { tid: number; busyUntil: number }>();

  constructor(
    private readonly events: TraceEvent[],
    private readonly pid: number,
    private readonly origin: number,
    name: string,
  ) {
    events.push({ ph: "M", name: "process_name", pid, args: { name } });
    events.push({ ph: "M", name: "process_sort_index", pid, args: { sort_index: pid } });
  }

  /** In order of their starts, on each track. */
  slice(track: string, name: string, from: number, to: number, args?: TraceEvent["args"]): void {
    const [ts, end] = [this.micros(from), this.micros(to)];
    let thread = this.thread(track);
    for (let next = 2; thread.busyUntil > ts; next++) thread = this.thread(`${track} ${next}`);
    thread.busyUntil = end;
    this.events.push({ ph: "X", name, pid: this.pid, tid: thread.tid, ts, dur: end - ts, args });
  }

  instant(track: string, name: string, time: number, args: TraceEvent["args"]): void {
    const { tid } = this.thread(track);
    this.events.push({ ph: "i", s: "t", name, pid: this.pid, tid, ts: this.micros(time), args });
  }

  counter(name: string, time: number, value: number): void {
    this.events.push({ ph: "C", name, pid: this.pid, ts: this.micros(time), args: { value } });
  }

  private micros(time: number): number {
    return Math.max(0, Math.round((time - this.origin) * 1e3) * 1e3);
  }

  private thread(name: string) {
    let thread = this.threads.get(name);
    if (!thread) {
      // Thread ids are shared by all processes, and each event has a place of its own.
      thread = { tid: 1_000_000 + this.events.length, busyUntil: 0 };
      this.threads.set(name, thread);
      this.events.push({
        ph: "M",
        name: "thread_name",
        pid: this.pid,
        tid: thread.tid,
        args: { name },
      });
    }
    return thread;
  }
}

export function traceOf(story: Story, processes: readonly ProcessState[]) {
  const events: TraceEvent[] = [];
  const extent = extentOf(story, processes);
  const lanes = lanesOf(story);

  const job = new TraceProcess(events, 1, extent[0], "job");
  for (const incident of story.incidents) {
    const { time, downtimeSeconds, cause, stages } = incident;
    const args = { cause, outcome: describeOutcome(incident) };
    job.slice("incidents", describeIncident(incident), time, time + downtimeSeconds, args);
    for (const { stage, time, text } of stages)
      job.instant("stages", STAGE_NAMES[stage], time, { text });
  }
  for (const curve of curvesOf(curveLane(lanes), story.clock, extent, COUNTER_BUCKETS)) {
    for (const [index, value] of curve.values.entries()) {
      if (value !== null) job.counter(curve.title, curve.times[index] as number, value);
    }
  }

  for (const [index, members] of lanes.entries()) {
    const { label, spans, marks } = laneOf(members, story);
    const rank = new TraceProcess(events, index + 2, extent[0], label);
    for (const { kind, from, to, text } of spans.filter(lasts).sort((a, b) => a.from - b.from)) {
      rank.slice(SPANS[kind].track, SPANS[kind].name, from, to, { text });
    }
    for (const { kind, time, text } of marks) rank.instant("events", kind, time, { text });
    for (const process of members)
      addSteps(rank, process, story, MOST_STEP_SLICES / processes.length);
  }
  return { traceEvents: events, displayTimeUnit: "ms" };
}

function lasts({ from, to }: Span): boolean {
  return to > from;
}

/** A step runs from the update before it to its own. */
function addSteps(rank: TraceProcess, process: ProcessState, { clock }: Story, most: number): void {
  const { steps, times } = process.metrics.table;
  const stride = Math.ceil(steps.length / most);
  for (let row = 0; row + 1 < steps.length; row += stride) {
    const end = Math.min(row + stride, steps.length - 1);
    const [before, last] = [steps[row], steps[end]] as [number, number];
    const name = last > before + 1 ? `steps ${before + 1} to ${last}` : `step ${last}`;
    rank.slice(
      "steps",
      name,
      clock.at(process, times[row] as number),
      clock.at(process, times[end] as number),
    );
  }
}
