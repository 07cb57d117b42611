import * as vscode from "vscode";
import { Failure } from "../../failure";
import { hasLiveTensors, linearLayersOf, liveTensorsOf } from "../../node/run/live-layers";
import { runProgress, runTitle } from "../../node/run/title";
import { describeDtypes, describeHealth, joinParts } from "../../run/describe";
import { type Layer, layerTitle } from "../../run/layers";
import { savedCheckpoints } from "../../run/run";
import type { TensorViews } from "../tensors/register";
import { iconFreeText, linkFreeText } from "../text";
import type { Focus, Shown } from "./focus";
import { openCheckpoint } from "./navigation";

/** Opens Check Layer on a layer's live tensors, over a connection that only watches. */
export async function checkLayer(views: TensorViews, shown: Shown, layer: Layer): Promise<void> {
  if (!hasLiveTensors(shown)) return explainNoLiveTensors(shown);
  views.checkLive(liveTensorsOf(shown, layer));
}

/** Opens Check All Layers on the linear and MoE layers of the run that is shown. */
export async function checkAllLayers(views: TensorViews, focus: Focus): Promise<void> {
  const { shown } = focus;
  if (!shown) {
    throw new Failure(
      "no-run",
      "Check All Layers needs a running trainer. Start one with Ulpscope: Debug Training Script, or open a checkpoint to check its weights.",
    );
  }
  if (!hasLiveTensors(shown)) return explainNoLiveTensors(shown);
  const layers = linearLayersOf(shown, focus.layersOf(shown.process).all());
  views.checkAllLive(runTitle(shown.run), layers);
}

export async function explainNoLiveTensors({ run }: Shown): Promise<void> {
  const latest = savedCheckpoints(run.processes).at(-1);
  const cause = `Check Layer reads a layer's tensors from the running trainer, and ${runTitle(run)} is over (${runProgress(run)}).`;
  const advice = latest
    ? "Run it again, or check the weights in its last checkpoint."
    : "Run it again to check a layer.";
  const actions = latest ? ["Open Last Checkpoint"] : [];
  const message = linkFreeText(`${cause} ${advice}`);
  if ((await vscode.window.showInformationMessage(message, ...actions)) && latest) {
    await openCheckpoint(latest.path, run);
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
  const options = {
    placeHolder: "Layer to check in bf16, fp16, fp8 and fp4",
    matchOnDescription: true,
  };
  return (await vscode.window.showQuickPick(items, options))?.layer;
}
