import type { EventOf } from "../protocol/events";
import { ShareHistory } from "./gradient-shares";
import { addStep, insertStep, Series, type StepRange } from "./series";
import { StepTable } from "./step-table";

export interface OptimizerMetrics {
  loss: Series;
  /** Before clipping where that is known, because a clipped norm is a flat line. */
  gradNorm: Series;
  /** The first step that came with a norm from before clipping. */
  firstClipped?: EventOf<"step">;
  /** This rank's part of what `gradNorm` lacks, where only some of a sharded model is clipped. */
  leftOutGradNorm: Series;
  lossScale: Series;
  learningRate: Series;
  attentionLogit: Series;
  shares: ShareHistory;
  latest: EventOf<"step">;
}

/** What the `step` events of one process add up to. */
export class Metrics {
  readonly optimizers = new Map<number, OptimizerMetrics>();
  readonly skipped: StepRange[] = [];
  /** A gradient norm that is not finite counts only if the step was taken all the same. */
  readonly nonFinite: StepRange[] = [];
  latestStep?: number;
  /** Whether the optimizers have had the same loss scale throughout, as under one scaler. */
  sharesScale = true;
  /** Whether any step came with a loss or a gradient norm. */
  hasMeasures = false;
  readonly table = new StepTable();

  /** Unix seconds. Undefined for a step that has not been recorded. */
  timeOf(step: number | undefined): number | undefined {
    return step === undefined ? undefined : this.table.timeOf(step);
  }

  add(event: EventOf<"step">): void {
    const { step, loss, skipped } = event;
    let metrics = this.optimizers.get(event.optimizer);
    if (!metrics) {
      metrics = {
        loss: new Series(),
        gradNorm: new Series(),
        leftOutGradNorm: new Series(),
        lossScale: new Series(),
        learningRate: new Series(),
        attentionLogit: new Series(),
        shares: new ShareHistory(),
        latest: event,
      };
      this.optimizers.set(event.optimizer, metrics);
    }
    metrics.latest = event;
    if (event.unclippedGradNorm !== undefined) metrics.firstClipped ??= event;
    metrics.loss.add(step, loss);
    metrics.gradNorm.add(step, gradNormOf(event));
    metrics.leftOutGradNorm.add(step, event.leftOutGradNorm);
    metrics.lossScale.add(step, event.lossScale);
    metrics.learningRate.add(step, event.learningRate);
    metrics.attentionLogit.add(step, event.attentionLogit);
    metrics.shares.add(event);

    this.latestStep = step;
    this.hasMeasures ||= loss !== undefined || gradNormOf(event) !== undefined;
    this.sharesScale &&= event.lossScale === this.optimizers.get(0)?.latest.lossScale;
    if (skipped) addStep(this.skipped, step);
    const isBad = isBadStep(event);
    if (isBad) addStep(this.nonFinite, step);
    this.table.add(event, isBad);
  }

  /** A step that thinning left out, told after later ones. Telling it twice does no harm. */
  addEarlier(event: EventOf<"step">): void {
    const { step } = event;
    const metrics = this.optimizers.get(event.optimizer);
    metrics?.loss.addEarlier(step, event.loss);
    metrics?.gradNorm.addEarlier(step, gradNormOf(event));
    metrics?.leftOutGradNorm.addEarlier(step, event.leftOutGradNorm);
    metrics?.lossScale.addEarlier(step, event.lossScale);
    metrics?.learningRate.addEarlier(step, event.learningRate);
    metrics?.attentionLogit.addEarlier(step, event.attentionLogit);

    const isBad = isBadStep(event);
    if (event.skipped) insertStep(this.skipped, step);
    if (isBad) insertStep(this.nonFinite, step);
    this.table.insert(event, isBad);
  }
}

function gradNormOf(event: EventOf<"step">): number | undefined {
  return event.unclippedGradNorm ?? event.gradNorm;
}

function isBadStep(event: EventOf<"step">): boolean {
  const hasBadNorm = isNonFinite(gradNormOf(event)) || isNonFinite(event.leftOutGradNorm);
  return isNonFinite(event.loss) || (!event.skipped && hasBadNorm);
}

function isNonFinite(value: number | undefined): boolean {
  return value !== undefined && !Number.isFinite(value);
}
