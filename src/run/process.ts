import type { EventOf, RunEvent } from "../protocol/events";
import type { Finding } from "../protocol/finding";
import { HeadroomHistory } from "./headroom-history";
import { Metrics } from "./metrics";

/** One trainer process, as its events describe it. The socket and the record both feed this. */
export class ProcessState {
  /** Absent only if the first line of the record was lost. */
  start?: EventOf<"start">;
  end?: EventOf<"end">;
  /** Present while the trainer is held. */
  stop?: EventOf<"stopped">;
  /** Unix seconds on the trainer's clock. */
  latestTime = 0;

  readonly metrics = new Metrics();
  readonly headroom = new HeadroomHistory();
  readonly models = new Map<string, EventOf<"model">>();
  /** The latest measures of each model. */
  readonly measures = new Map<string, EventOf<"layers">>();
  /** By id, each with the time at which it began. */
  readonly findings = new Map<number, { finding: Finding; time: number }>();
  /** The ids of the findings that the trainer has been held for. */
  readonly heldFor = new Set<number>();
  readonly checkpoints: EventOf<"checkpoint">[] = [];
  readonly gaps: EventOf<"gap">[] = [];

  /** Grows with every event, and `layerRevision` with those that the layer tree shows. */
  revision = 0;
  layerRevision = 0;

  constructor(readonly id: string) {}

  get rank(): number {
    return this.start?.rank ?? 0;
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
    this.latestTime = event.time;
    switch (event.type) {
      case "start":
        this.start = event;
        break;
      case "step":
        this.metrics.add(event);
        break;
      case "model":
        this.models.set(event.model, event);
        this.layerRevision++;
        break;
      case "layers":
        this.measures.set(event.model, event);
        this.headroom.add(event);
        this.layerRevision++;
        break;
      case "finding":
        this.addFinding(event);
        this.layerRevision++;
        break;
      case "checkpoint":
        this.checkpoints.push(event);
        break;
      case "gap":
        this.gaps.push(event);
        break;
      case "stopped":
        this.stop = event;
        if (event.finding !== undefined) this.heldFor.add(event.finding);
        break;
      case "resumed":
        this.stop = undefined;
        break;
      case "end":
        this.end = event;
        this.stop = undefined;
        break;
    }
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
