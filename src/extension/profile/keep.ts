import * as vscode from "vscode";
import type { Profile, SourceLine } from "../../protocol/profile";
import { describeGain, isSameLine, lineTitle } from "../../run/profile";
import { linkFreeText } from "../text";

const CASTS = /^(to|type|type_as|half|bfloat16)$/;

/** Says what keeping a line in float32 gains, and how. Only its author knows which edit is right. */
export async function keepInFloat32(profile: Profile, source: SourceLine): Promise<void> {
  const line = profile.lines.find((it) => isSameLine(it, source));
  if (!line) return;
  const how = line.ops.some((op) => op.startsWith("the cast of"))
    ? "Keep the buffer out of this cast, or put its float32 values back afterwards."
    : line.ops.every((op) => CASTS.test(op))
      ? "Cast to float32 here, and to 16 bits only after the value has been used."
      : "Call .float() on its operands. If it has a matrix product, also put it under torch.autocast(device, enabled=False).";
  const gain = `With ${lineTitle(line)} in fp32, the gradients' error on step ${profile.step} went ${describeGain(profile, line)}.`;
  await vscode.window.showInformationMessage(linkFreeText(`${gain} ${how}`), "Close");
}
