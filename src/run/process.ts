import type { EventOf, RunEvent } from "../protocol/events";
import type { Finding } from "../protocol/finding";
import type { Pulse } from "../protocol/incident-events";
import type { FullRecord } from "./compare/full-record";
import { HeadroomHistory } from "./headroom-history";
import { Metrics } from "./metrics";
import type { Dump, LastWords } from "./pulse";
import { parseEvent, parseJson } from "./record";

/** More than a thinned record has. A socket sends every one, for as long as the run lasts. */
const MOST_PACES = 80_000;

/** One trainer process, as its events describe it. The socket and the record both feed this. */
export class ProcessState {
  /** Absent only if the first line of the record was lost. */
  start?: EventOf<"start">;
  end?: EventOf<"end">;
  /** Present while the trainer is held. */
  stop?: EventOf<"stopped">;
  placement?: EventOf<"placement">;
  layout?: EventOf<"layout">;
  failure?: EventOf<"failure">;
  /** The user ended it from the editor, before it had failed or finished. */
  isCancelled = false;
  /** From the pulse file, and so absent over a socket and after a clean exit. */
  pulse?: Pulse;
  dump?: Dump;
  /** Unix seconds on the trainer's clock. */
  latestTime = 0;

  readonly metrics = new Metrics();
  readonly models = new Map<string, EventOf<"model">>();
  /** By id, each with the time at which it began. */
  readonly findings = new Map<number, { finding: Finding; time: number }>();
  /** The ids of the findings that the trainer has been held for. */
  readonly heldFor = new Set<number>();
  readonly checkpoints: EventOf<"checkpoint">[] = [];
  /** The latest word on each part. */
  readonly gaps = new Map<string, EventOf<"gap">>();
  readonly actions: EventOf<"action">[] = [];
  /** The hash of each source file, as the trainer read it. */
  readonly sources = new Map<string, string | undefined>();
  /** Each hold, with no `until` while it lasts. */
  readonly holds: { stop: EventOf<"stopped">; until?: number }[] = [];
  readonly profiles: EventOf<"profile">[] = [];
  /** The latest word on a profile that was asked for, until that profile comes. */
  profiling?: EventOf<"profiling">;
  readonly verifications: EventOf<"verification">[] = [];
  readonly signals: EventOf<"signal">[] = [];
  /** The latest word on each. */
  readonly stalls: EventOf<"stall">[] = [];
  readonly paces: EventOf<"pace">[] = [];
  readonly restores: EventOf<"restore">[] = [];
  readonly quorums: EventOf<"quorum">[] = [];
  readonly failedCommits: EventOf<"commitFailed">[] = [];
  readonly supervisions: EventOf<"supervision">[] = [];

  /** Grows with every event, and `layerRevision` with those that the layer tree shows. */
  revision = 0;
  layerRevision = 0;

  private readonly history = new HeadroomHistory();
  private readonly latestMeasures = new Map<string, EventOf<"layers">>();
  private readonly unparsedMeasures = new Map<string, () => RunEvent | string>();

  /** `full` takes every step and audit, for a comparison. */
  constructor(
    readonly id: string,
    readonly full?: FullRecord,
  ) {}

  /** The latest measures of each model. */
  get measures(): ReadonlyMap<string, EventOf<"layers">> {
    this.parseMeasures();
    return this.latestMeasures;
  }

  get headroom(): HeadroomHistory {
    this.parseMeasures();
    return this.history;
  }

  get rank(): number {
    return this.layout?.rank ?? this.start?.rank ?? 0;
  }

  get worldSize(): number {
    return this.layout?.worldSize ?? this.start?.worldSize ?? 1;
  }

  /** The torchft replica group, within which `rank` counts. */
  get replica(): string | undefined {
    return this.placement?.replica;
  }

  /** The same for every attempt of one rank of one replica. */
  get lane(): string {
    return `${this.rank} ${this.replica ?? ""}`;
  }

  /** The first step that it has not finished. */
  get nextStep(): number {
    const { latestStep, table } = this.metrics;
    const told = this.failure?.step ?? this.end?.steps;
    if (told !== undefined) return told;
    // A `step` event comes before the update, so only the pulse knows whether that ended.
    if (this.pulse)
      return this.pulse.time >= (table.times.at(-1) ?? 0) ? this.pulse.step : (latestStep ?? 0);
    return latestStep === undefined ? (this.restores.at(-1)?.step ?? 0) : latestStep + 1;
  }

  /** Whether it exited with an exception or an error code that the user did not ask for. */
  get hasEndedBadly(): boolean {
    return !this.isCancelled && (this.end?.error !== undefined || Boolean(this.end?.exitCode));
  }

  /** The finding that the trainer is held for. */
  get stopFinding(): Finding | undefined {
    const id = this.stop?.finding;
    return id === undefined ? undefined : this.findings.get(id)?.finding;
  }

  /**
   * Whether this is more than an update. An overflow takes over the id of the warning that foretold
   * it, and a note may become a warning.
   */
  isNew({ id, kind, severity }: Finding): boolean {
    const known = this.findings.get(id)?.finding;
    return known?.kind !== kind || known.severity !== severity;
  }

  apply(event: RunEvent): void {
    this.revision++;
    this.latestTime = Math.max(this.latestTime, event.time);
    switch (event.type) {
      case "start":
        this.start = event;
        break;
      case "step":
        this.metrics.add(event);
        this.full?.add(event);
        break;
      case "backfill":
        for (const fields of event.steps) {
          const step = parseEvent({ type: "step", seq: event.seq, ...fields });
          if (typeof step === "string" || step.type !== "step") continue;
          this.metrics.addEarlier(step);
          this.full?.addEarlier(step);
        }
        break;
      case "model":
        this.models.set(event.model, event);
        this.layerRevision++;
        break;
      case "layers":
        this.addMeasures(event);
        this.full?.addAudit(event.step, event.model, () => event);
        this.layerRevision++;
        break;
      case "settings":
        this.full?.settings.push(event);
        break;
      case "finding":
        this.addFinding(event);
        this.layerRevision++;
        break;
      case "checkpoint":
        this.checkpoints.push(event);
        break;
      case "gap":
        this.gaps.set(event.part, event);
        break;
      case "stopped":
        this.stop = event;
        this.holds.push({ stop: event });
        if (event.finding !== undefined) this.heldFor.add(event.finding);
        break;
      case "resumed":
        this.endHold(event.time);
        break;
      case "end":
        this.end = event;
        this.endHold(event.time);
        break;
      case "action":
        this.actions.push(event);
        this.layerRevision++;
        break;
      case "cancel":
        this.isCancelled ||= !this.failure && !this.end;
        break;
      case "sources":
        for (const { file, sha256 } of event.files) this.sources.set(file, sha256);
        break;
      case "profile":
        this.profiles.push(event);
        if (event.asked) this.profiling = undefined;
        break;
      case "profiling":
        this.profiling = event;
        break;
      case "layout":
        this.layout = event;
        break;
      case "verification":
        this.verifications.push(event);
        break;
      case "placement":
        this.placement = event;
        break;
      case "failure":
        this.failure = event;
        break;
      case "signal":
        this.signals.push(event);
        break;
      case "stall":
        if (this.stalls.at(-1)?.ended === false) this.stalls.pop();
        this.stalls.push(event);
        break;
      case "pace":
        this.addPace(event);
        break;
      case "restore":
        this.restores.push(event);
        break;
      case "quorum":
        this.quorums.push(event);
        break;
      case "commitFailed":
        this.failedCommits.push(event);
        break;
      case "supervision":
        this.supervisions.push(event);
        break;
    }
  }

  /** For a record that was read again. Views know a process by this object, and so keep it. */
  become(other: ProcessState): void {
    const revision = this.revision + other.revision;
    const layerRevision = this.layerRevision + 1;
    Object.assign(this, other, { revision, layerRevision });
  }

  /** Only each model's latest is kept, and it is parsed when someone asks. */
  deferMeasures(model: string, parse: () => RunEvent | string, step: number): void {
    this.unparsedMeasures.set(model, parse);
    this.full?.addAudit(step, String(parseJson(model)), parse);
    this.revision++;
    this.layerRevision++;
  }

  hearPulse(pulse: Pulse | undefined): void {
    if (!pulse || (pulse.time === this.pulse?.time && pulse.step === this.pulse.step)) return;
    this.revision++;
    this.pulse = pulse;
    this.latestTime = Math.max(this.latestTime, pulse.time);
  }

  /** For a process that will write no more. */
  hearLastWords({ pulse, steps, dump }: LastWords): void {
    this.hearPulse(pulse);
    if (dump && !this.dump) this.revision++;
    this.dump = dump;
    const { latestStep = -1, table } = this.metrics;
    const recordedUntil = table.times.at(-1) ?? 0;
    for (const event of steps) {
      if (event.time >= recordedUntil && event.step > latestStep) this.apply(event);
      else this.metrics.addEarlier(event);
    }
    if (pulse?.exitCode !== undefined && !this.end) {
      const { time, step, exitCode } = pulse;
      const message = "The end of the record could not be written, as when a disk is full.";
      this.apply({ type: "gap", seq: 0, time, part: "record", message });
      this.apply({ type: "end", seq: 0, time, steps: step, exitCode });
    }
  }

  private addPace(event: EventOf<"pace">): void {
    if (this.paces.push(event) <= MOST_PACES) return;
    // Every rank keeps the same steps, since they are compared.
    const old = this.paces.splice(0, MOST_PACES / 2);
    const steps = old.reduce((most, { step }) => Math.max(most, step), 0) - (old[0]?.step ?? 0);
    const stride = 2 ** Math.ceil(Math.log2(Math.max(1, steps / (MOST_PACES / 4))));
    this.paces.unshift(...old.filter(({ step }) => step % stride === 0).slice(-MOST_PACES / 4));
  }

  private addMeasures(event: EventOf<"layers">): void {
    this.latestMeasures.set(event.model, event);
    this.history.add(event);
  }

  private parseMeasures(): void {
    for (const parse of this.unparsedMeasures.values()) {
      const event = parse();
      if (typeof event === "string" || event.type !== "layers") continue;
      // A later one may have been parsed at once.
      if (event.seq >= (this.latestMeasures.get(event.model)?.seq ?? 0)) this.addMeasures(event);
    }
    this.unparsedMeasures.clear();
  }

  private endHold(time: number): void {
    const hold = this.holds.at(-1);
    if (hold) hold.until ??= time;
    this.stop = undefined;
  }

  private addFinding({ finding, time: reportedAt }: EventOf<"finding">): void {
    const known = this.findings.get(finding.id);
    if (known && !this.isNew(finding)) {
      known.finding = finding;
      return;
    }
    // Lost updates and the like are reported many steps after they began.
    const time = Math.min(reportedAt, this.metrics.timeOf(finding.step) ?? Infinity);
    // It goes to the end, since the map's order settles ties in time.
    this.findings.delete(finding.id);
    this.findings.set(finding.id, { finding, time });
  }
}
