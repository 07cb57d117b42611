// A diffusers pipeline: a folder for each component, and model_index.json, which names them.
import { likelyMissingPart, missingPart, WAIT_OR_EARLIER } from "../audit/gaps";
import { addDefects, type Checkpoint, emptyCheckpoint, include } from "../checkpoint";
import { readJsonObject } from "../json";
import type { Folder } from "../source";
import { readFiles } from "./bundle";
import { isModelFile, isSave, NUMBERED } from "./file-names";

const PIPELINE_INDEX = "model_index.json";
const USUAL_COMPONENT =
  /^(unet|(vq)?vae|transformer|text_encoder(_\d)?|tokenizer(_\d)?|scheduler)$/;
const WITHOUT_WEIGHTS = /Scheduler|Tokenizer|Processor|FeatureExtractor|Guid(er|ance)/;

export function isPipeline(files: string[], folder: Folder): boolean {
  if (files.includes(PIPELINE_INDEX)) return true;
  const folders = folder.folders();
  // Most pipelines save their autoencoder first. A denoiser is often saved by itself.
  const isBegun = files.length === 0 && /^(vq)?vae$/.test(folders.join());
  const hasSeveral = folders.filter((name) => USUAL_COMPONENT.test(name)).length > 1;
  if (!(isBegun || hasSeveral) || files.some(isModelFile) || isSave(folder)) return false;
  return componentsIn(folder).length > 0;
}

/** The folders that hold its models. Saves of the run that made it may lie beside them. */
export function componentsIn(folder: Folder): string[] {
  return folder.folders().filter((name) => {
    const part = folder.folder(name);
    return !NUMBERED.test(name) && !isSave(part) && part.files().some(isModelFile);
  });
}

export function readPipeline(folder: Folder): Checkpoint {
  const whole = emptyCheckpoint(folder.name, "diffusers pipeline");
  const components = componentsIn(folder);
  for (const name of components) include(whole, readFiles(folder.folder(name), true), name);

  const index = folder.file(PIPELINE_INDEX);
  if (!index) {
    const message = `It has a pipeline's folders but no ${PIPELINE_INDEX}, which diffusers writes at the end, so this save may not have finished.`;
    const fix = `${WAIT_OR_EARLIER} If its models were saved one by one, audit the folder of each.`;
    return addDefects(whole, [likelyMissingPart(message, fix)]);
  }
  const missing = Object.entries(readJsonObject(index)).flatMap(([name, entry]) => {
    const type = Array.isArray(entry) && !name.startsWith("_") ? entry[1] : undefined;
    if (typeof type !== "string" || components.includes(name)) return [];
    if (!WITHOUT_WEIGHTS.test(type)) return `the weights of ${name}`;
    const isThere = folder.folders().includes(name) && folder.folder(name).files().length > 0;
    return isThere ? [] : `the folder ${name}`;
  });
  const consequence = `${PIPELINE_INDEX} lists it, so from_pretrained fails`;
  return addDefects(
    whole,
    missing.map((part) => missingPart(part, consequence)),
  );
}
