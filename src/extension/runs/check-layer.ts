import * as vscode from "vscode";
import { describeDtypes, describeHealth, fileName, joinParts } from "../../run/describe";
import { type Layer, layerTitle } from "../../run/layers";
import { isRunning, savedCheckpoints } from "../../run/run";
import type { TensorViews } from "../tensors/register";
import { iconFreeText, linkFreeText } from "../text";
import type { Shown } from "./focus";
import { openCheckpoint } from "./navigation";
import { runProgress, runTitle } from "./title";

/** Opens Check Layer on a layer's live tensors, over a connection that only watches. */
export async function checkLayer(views: TensorViews, shown: Shown, layer: Layer): Promise<void> {
  const { run, process } = shown;
  if (!hasLiveTensors(shown)) return explainNoLiveTensors(shown);
  views.checkLive({
    title: layerTitle(layer),
    async load(signal) {
      const client = await run.connect(process);
      try {
        return await client.tensors({ model: layer.model, module: layer.module }, signal);
      } finally {
        client.close();
      }
    },
  });
}

export function hasLiveTensors({ run, process }: Shown): boolean {
  const status = run.statusOf(process);
  // A silent trainer may only be slow, so it is worth a try.
  return isRunning(status) || status === "silent";
}

export async function explainNoLiveTensors({ run }: Shown): Promise<void> {
  const latest = savedCheckpoints(run.processes).findLast(({ path }) =>
    path.endsWith(".safetensors"),
  );
  const cause = `Check Layer reads a layer's tensors from the running trainer, and ${runTitle(run)} is over (${runProgress(run)}).`;
  const advice = latest
    ? "Run it again, or check the weights in its last checkpoint."
    : "Run it again to check a layer.";
  const actions = latest ? [`Open ${fileName(latest.path)}`] : [];
  const message = linkFreeText(`${cause} ${advice}`);
  if ((await vscode.window.showInformationMessage(message, ...actions)) && latest) {
    await openCheckpoint(latest.path);
  }
}

/** Offers `first`, the layer that the user most likely means, at the top. */
export async function pickLayer(layers: Layer[], first?: Layer): Promise<Layer | undefined> {
  const ordered = first ? [first, ...layers.filter((layer) => layer !== first)] : layers;
  const items = ordered.map((layer) => {
    const { measures, health } = layer;
    const facts = [layer.class, measures && describeDtypes(measures), describeHealth(health)];
    return {
      label: iconFreeText(layerTitle(layer)),
      description: iconFreeText(joinParts(facts)),
      layer,
    };
  });
  const options = { placeHolder: "Layer to check in bf16, fp16 and fp8", matchOnDescription: true };
  return (await vscode.window.showQuickPick(items, options))?.layer;
}
