// A moving average shows what the model beside it should hold. It also hides that model's absence
// from the rules that only ask whether there are weights.
import { elementCount } from "../../numeric/tensor";
import { readValues } from "../../numeric/values";
import { IN_MEMORY_FORMAT } from "../remote";
import { type AuditFinding, finding, naming } from "./finding";
import { likelyMissingPart } from "./gaps";
import { isModelWeight, type Measured, type Rule, type Subject } from "./subject";
import { isUngathered } from "./weights";

const MODEL = /^(model|(model_)?state_dict|model_state|net(work)?|module|weights|params)$/;
const AVERAGE = /(^|_)(ema|swa|averaged?|avg|shadow)\d*(_|$)/i;
const WRAPPERS = /^((module|_orig_mod|model)\.)+/;
const FIX =
  "Resume from another checkpoint. If the average is sound, you can load it into the model and start a fresh optimizer.";
const [MIN_VALUES, MAX_VALUES] = [64, 4096];
/** Two random vectors of `MIN_VALUES` seldom get this close. */
const MIN_COSINE = 0.25;
/** An average that starts at zero is small at first, so the weight must also be this large. */
const FAR_LARGER = 1000;

const keyOf = (name: string) => name.split(".", 1)[0] as string;
const isAverage = ({ name }: Measured) => AVERAGE.test(keyOf(name));
const sizeOf = ({ shape }: Measured) => elementCount(shape);

type Pair = [weight: Measured, average: Measured];

export const unlikeAverage: Rule = (subject) => {
  const { checkpoint, tensors, unlisted } = subject;
  if (checkpoint.format === IN_MEMORY_FORMAT) return [];
  const averages = tensors.filter(
    (it) => isModelWeight(it) && it.shape.length > 1 && isAverage(it),
  );
  if (averages.length === 0) return [];
  // Other rules name these causes.
  if (checkpoint.tensors.some((it) => it.absent || isUngathered(it))) return [];
  // With `None` in the model's place, a trainer means to resume from the average.
  const notes = [...checkpoint.metadata].flatMap(([key, it]) =>
    /^(None|\{\})$/.test(it) ? [] : key,
  );
  const key = [...tensors.map(({ name }) => name), ...notes]
    .map(keyOf)
    .find((it) => MODEL.test(it));
  if (key === undefined) return [];

  const others = [...tensors, ...unlisted].filter(
    (it) => it.role !== "optimizer" && !isAverage(it),
  );
  const pairs = paired(others, averages);
  const [claimed, matched] = [0, 1].map((side) => new Set(pairs.map((pair) => pair[side])));
  const spareSizes = new Set(others.filter((it) => !claimed?.has(it)).map(sizeOf));
  const orphans = averages.filter((it) => !matched?.has(it) && !spareSizes.has(sizeOf(it)));
  if (orphans.length === 0) return compareValues(subject, pairs);
  const message = `Its "${key}" lacks weights that the average has: nothing goes with ${naming(orphans)}.`;
  return [likelyMissingPart(message, FIX)];
};

/** Gives each average the weight of its shape that has the longest end of its name. */
function paired(weights: Measured[], averages: Measured[]): Pair[] {
  const byStem = new Map<string, Measured[]>();
  for (const weight of weights) {
    const stem = weight.name.slice(keyOf(weight.name).length + 1).replace(WRAPPERS, "");
    const id = `${stem} ${weight.shape}`;
    if (!byStem.get(id)?.push(weight)) byStem.set(id, [weight]);
  }
  return averages.flatMap((average): Pair[] => {
    const parts = average.name.split(".");
    const ids = parts.map((_, at) => `${parts.slice(at).join(".")} ${average.shape}`);
    const [weight, another] = ids.map((id) => byStem.get(id)).find(Boolean) ?? [];
    // Where two networks have that name, only the shape is known.
    return weight && !another ? [[weight, average]] : [];
  });
}

function compareValues(subject: Subject, all: Pair[]): AuditFinding[] {
  const isWhole = ({ statistics }: Measured) => statistics.nan + statistics.inf === 0;
  const largest = ({ statistics }: Measured) => statistics.absmax ?? 0;
  const pairs = all.filter(
    (pair) => pair.every((it) => isModelWeight(it) && isWhole(it)) && largest(pair[1]) > 0,
  );
  const large = pairs.filter(([weight]) => sizeOf(weight) >= MIN_VALUES);
  const unrelated = large.filter((pair) => cosine(subject, pair) < MIN_COSINE);
  // Before the first step, an average may be a model of its own, but then at the same scale.
  const mayBeNew = ([weight, average]: Pair) =>
    subject.step === 0 && Math.abs(Math.log10(largest(weight) / largest(average))) < 1;
  const strange = unrelated.filter((pair) => !mayBeNew(pair));
  const huge = pairs.filter(
    ([weight, average]) => largest(weight) > FAR_LARGER * Math.max(1, largest(average)),
  );
  const odd = huge.length > 0 || 2 * strange.length <= large.length ? huge : strange;
  if (odd.length === 0) return [];
  const weights = odd.map(([weight]) => weight);
  const how = odd === huge ? `over ${FAR_LARGER} times as large as` : "unrelated to";
  const message = `The values of ${naming(weights)} are ${how} those of the average, ${naming(odd.map(([, average]) => average))}. One of the two was overwritten, or is of another run.`;
  return [finding({ kind: "unlike-average", severity: "warning", message, fix: FIX }, weights)];
}

/** Of their first values. It is NaN where the average's are all zero, which shows nothing. */
function cosine({ kernels }: Subject, [weight, average]: Pair): number {
  const count = Math.min(sizeOf(weight), MAX_VALUES, kernels.capacity);
  const read = (tensor: Measured) => readValues(kernels, tensor, 0, new Float64Array(count));
  const dot = (a: Float64Array, b: Float64Array) =>
    a.reduce((sum, value, at) => sum + value * (b[at] as number), 0);
  const [own, mean] = [read(weight), read(average)];
  return dot(own, mean) / Math.sqrt((dot(own, own) || 1) * dot(mean, mean));
}
