// The configuration that `save_pretrained` writes with the weights, in transformers, PEFT and diffusers.
import { Failure } from "../../failure";
import { type AuditFinding, finding } from "../audit/finding";
import { missingPart, unfinishedSave, WAIT_OR_EARLIER } from "../audit/gaps";
import { readJsonObject } from "../json";
import type { Folder } from "../source";

const ADAPTER_CONFIG = "adapter_config.json";
const CONFIG = "config.json";

export function missingConfig(folder: Folder): AuditFinding[] {
  const has = (stem: string) => folder.files().some((file) => file.startsWith(stem));
  if (has("adapter_model.") && !has(ADAPTER_CONFIG))
    return [unfinishedSave("PEFT", ADAPTER_CONFIG)];
  if (has("diffusion_pytorch_model") && !has(CONFIG)) {
    return [missingPart(`${folder.name}/${CONFIG}`, "diffusers cannot build the model without it")];
  }
  return [ADAPTER_CONFIG, CONFIG].flatMap((name) => {
    const source = folder.file(name);
    try {
      if (source) readJsonObject(source);
      return [];
    } catch (error) {
      if (!(error instanceof Failure)) throw error;
      const { code: kind, message } = error;
      return finding({ kind, severity: "error", message, fix: WAIT_OR_EARLIER });
    }
  });
}
