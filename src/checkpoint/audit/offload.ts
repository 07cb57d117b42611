// A .dat file has no header, so bits of one 16-bit dtype load as another without complaint.
import { elementCount, readElements } from "../../numeric/tensor";
import { formatShape, shortDtype } from "../../protocol/format";
import type { StoredTensor } from "../checkpoint";
import { haveSameBytes } from "../diff/bytes";
import { compareTensors } from "../diff/compare";
import { matchNames } from "../diff/match";
import { findDtype } from "../dtype-names";
import { OFFLOAD_AGAIN, OFFLOAD_FORMAT } from "../layouts/offload";
import { isParameterName } from "../roles";
import { type AuditFinding, finding, naming } from "./finding";
import type { Rule, Subject } from "./subject";

type Verdict = [kind: string, severity: AuditFinding["severity"], detail: string];

const WRONG_DTYPE = "offload-dtype-mismatch";
const STALE = "offload-stale-entry";

export const offload: Rule = (subject) => {
  const { checkpoint, model } = subject;
  const isFolder = checkpoint.format === OFFLOAD_FORMAT;
  const originals = model && isFolder ? matchNames(checkpoint.tensors, model.tensors) : new Map();
  const groups = new Map<string, { verdict: Verdict; tensors: StoredTensor[] }>();
  for (const tensor of checkpoint.tensors) {
    const isDat = isFolder && !tensor.absent && !tensor.where;
    const verdict = isDat ? judge(subject, tensor, originals.get(tensor)) : judgeLive(tensor);
    if (!verdict) continue;
    const key = verdict.slice(0, 2).join();
    const group = groups.get(key) ?? { verdict, tensors: [] };
    groups.set(key, group);
    group.tensors.push(tensor);
  }
  return [...groups.values()].map(({ verdict: [kind, severity, detail], tensors }) =>
    finding(
      {
        kind,
        severity,
        message: `The offload index is wrong for ${naming(tensors)}: ${detail}.`,
        fix: OFFLOAD_AGAIN,
      },
      tensors,
    ),
  );
};

/** In a trainer, the parameter that was left on the meta device still has the model's dtype. */
function judgeLive({ dtype, offloadDtype }: StoredTensor): Verdict | undefined {
  if (offloadDtype === undefined || !isConfusable(offloadDtype, dtype.name)) return undefined;
  return [
    WRONG_DTYPE,
    "error",
    `it says ${shortDtype(offloadDtype)}, and the model is ${shortDtype(dtype.name)}`,
  ];
}

const isConfusable = (a: string, b: string) => a !== b && findDtype(a)?.bits === findDtype(b)?.bits;

function judge(
  subject: Subject,
  tensor: StoredTensor,
  original?: StoredTensor,
): Verdict | undefined {
  const { kernels, model, dtype } = subject;
  const says = `it says ${shortDtype(tensor.dtype.name)}`;
  if (original && !original.absent) {
    if (original.shape.join() !== tensor.shape.join()) {
      return [
        STALE,
        "error",
        `it says ${formatShape(tensor.shape)}, and the model has ${formatShape(original.shape)}`,
      ];
    }
    const { status } = compareTensors(kernels, original, tensor);
    // A model that is loaded in another dtype is offloaded in that dtype.
    if (status === "same" || status === "rounded" || status === "dtype-changed") return undefined;
    if (isConfusable(tensor.dtype.name, original.dtype.name) && haveSameBytes(original, tensor)) {
      return [
        WRONG_DTYPE,
        "error",
        `${says}, but the file holds the model's ${shortDtype(original.dtype.name)} bits, which load silently as other numbers`,
      ];
    }
    return judgeBits(tensor) ?? [STALE, "error", "the offloaded values are not the model's"];
  }
  if (
    dtype &&
    isParameterName(tensor.name) &&
    tensor.dtype.bits === 16 &&
    isConfusable(tensor.dtype.name, dtype)
  ) {
    return [WRONG_DTYPE, "error", `${says}, and the model is ${shortDtype(dtype)}`];
  }
  // A saved model leaves out tied weights and some buffers, which are offloaded all the same.
  const isTied = () =>
    model?.tensors.some(
      (it) =>
        !it.absent &&
        it.shape.join() === tensor.shape.join() &&
        compareTensors(kernels, it, tensor).status !== "changed",
    );
  const isLeftOver = model && !original && isParameterName(tensor.name) && !isTied();
  return (
    judgeBits(tensor) ??
    (isLeftOver
      ? [STALE, "warning", "the model has no such tensor, so the entry is left from another"]
      : undefined)
  );
}

const SAMPLE = 4096;
const MIN_DISTINCT = 32;

/** With no model to go by: weights cluster around zero, and misread ones do not. */
function judgeBits(tensor: StoredTensor): Verdict | undefined {
  const { name, bits } = tensor.dtype;
  if (bits !== 16 || !isParameterName(tensor.name) || elementCount(tensor.shape) < MIN_DISTINCT)
    return undefined;
  const values = readElements(tensor, 0, SAMPLE).map(Number).filter(Boolean);
  const sizes = Float64Array.from(values, Math.abs).sort();
  const quantile = (share: number) => sizes[Math.floor(share * sizes.length)] as number;
  const negatives = values.filter((value) => value < 0).length / values.length;
  if (new Set(values).size < MIN_DISTINCT || negatives < 0.2 || negatives > 0.8) return undefined;
  // Every bf16 from 2^-15 to 2^8 reads as an fp16 from 0.5 to 4.
  if (
    name === "float16" &&
    quantile(0.02) >= 0.5 &&
    quantile(0.98) < 4 &&
    quantile(0.75) / quantile(0.25) < 1.4
  ) {
    return [
      WRONG_DTYPE,
      "error",
      "it says fp16, but the values have both signs and none is near zero, as when bf16 bits are read as fp16",
    ];
  }
  // An fp16 binade spreads over eight of bf16's.
  if (name === "bfloat16" && quantile(0.5) < 2 ** -20 && quantile(0.75) / quantile(0.25) > 2 ** 8) {
    return [
      WRONG_DTYPE,
      "error",
      "it says bf16, but the values are tiny and spread over many powers of ten, as when fp16 bits are read as bf16",
    ];
  }
  return undefined;
}
