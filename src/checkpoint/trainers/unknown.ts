// A folder that names no trainer. The Trainer and Accelerate write the weights first, so it may
// also be a save of theirs that was cut short there.
import { type AuditFinding, finding } from "../audit/finding";
import { WAIT_OR_EARLIER, weightsOnly } from "../audit/gaps";
import { SAVE_FOLDER } from "../layouts/file-names";
import type { Save } from "./save";
import { missingSincePrevious, neighboursOf, stateFiles } from "./siblings";

const ACCELERATES_FIRST = /^(model(_\d+)?\.safetensors|pytorch_model(_\d+)?\.bin)$/;

export function missingFromUnknown({ folder }: Save): AuditFinding[] {
  const files = folder.files();
  // Neither of them writes a .pt file before its other state, and one may hold a whole run's.
  const hasMore = stateFiles(folder).length > 0 || files.some((it) => /\.(pth?|ckpt)$/.test(it));
  if (hasMore) return missingSincePrevious(folder);

  const neighbours = Object.values(neighboursOf(folder)).flatMap((it) => it ?? []);
  const isHabit = neighbours.length > 0 && neighbours.every((it) => stateFiles(it).length === 0);
  if (SAVE_FOLDER.test(folder.name)) {
    if (isHabit) return [weightsOnly("nor have the saves beside it")];
    const message = `It has only weights, though it is named as the Trainer and Accelerate name their saves. They write the weights first, so this save seems not to have finished.`;
    const fix = `${WAIT_OR_EARLIER} If it was meant to hold only weights, give the audit their file.`;
    return [finding({ kind: "unfinished-save", severity: "error", message, fix })];
  }
  const missing = missingSincePrevious(folder);
  const isBare = files.every((file) => ACCELERATES_FIRST.test(file) || file.startsWith("."));
  if (missing.length > 0 || isHabit || !isBare) return missing;
  return [weightsOnly("it is an export, or a save of Accelerate's that stopped after the weights")];
}
