// ZeRO's offload settings, which DeepSpeed's JSON and Accelerate's YAML spell differently.
import type { Report } from "../rule";
import type { ConfigNode } from "./tree";

export interface Offload {
  what: "parameters" | "optimizer";
  device: ConfigNode | undefined;
  nvmePath: ConfigNode | undefined;
  stage: number | undefined;
}

export function* checkOffload({ what, device, nvmePath, stage }: Offload): Iterable<Report> {
  if (typeof device?.value !== "string" || ["none", "auto"].includes(device.value)) return;
  const { at, value } = device;
  const neededStage = what === "parameters" ? 3 : 1;
  if (value !== "cpu" && value !== "nvme") {
    yield {
      at,
      message: `DeepSpeed cannot offload to "${value}".`,
      fix: `Use cpu, nvme or none${value === value.toLowerCase() ? "" : ", in lower case"}.`,
    };
  } else if (stage !== undefined && stage < neededStage) {
    yield {
      at,
      severity: "warning",
      message: `ZeRO stage ${stage} does not offload the ${what}, so this does nothing.`,
      fix: `Use stage ${neededStage}${neededStage < 3 ? " or higher" : ""}, or remove it.`,
    };
  } else if (value === "nvme" && stage !== undefined && stage < 3) {
    yield {
      at,
      severity: "warning",
      message: `Only ZeRO stage 3 offloads to NVMe. Stage ${stage} keeps the optimizer in host memory.`,
      fix: "Use stage 3, or the device cpu.",
    };
  } else if (value === "nvme" && stage === 3 && !nvmePath?.value) {
    yield {
      at,
      message: `Offloading the ${what} to NVMe needs a path, and DeepSpeed fails without one.`,
      fix: "Give the NVMe path: a folder on the local drive.",
    };
  }
}
