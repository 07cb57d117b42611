import * as vscode from "vscode";
import { checkWeights, liveLocation } from "../../node/tensors/check-threads";
import { checkLiveLayers, type LiveTensors } from "../../node/tensors/live-layers";
import type { Location } from "../../node/tensors/location";
import { CheckPanel } from "./check-panel";
import { ModelPanel } from "./model-panel";

export type { LiveTensors };

export interface TensorViews {
  checkLive(tensors: LiveTensors): void;
  /** The layers' titles must differ. */
  checkAllLive(title: string, layers: LiveTensors[]): void;
  checkTensor(location: Location, tensor: string): void;
  checkAll(location: Location): void;
}

export function registerTensorViews(context: vscode.ExtensionContext): TensorViews {
  const checks = new CheckPanel(context.extensionUri);
  const models = new ModelPanel(context.extensionUri);
  context.subscriptions.push(checks, models);

  const views: TensorViews = {
    checkLive: ({ title, load }) =>
      checks.show({
        title,
        tab: title,
        locate: async (signal) => liveLocation(await load(signal)),
      }),
    checkAllLive: (title, layers) =>
      models.show({
        title,
        basis: "products",
        run: (options) => checkLiveLayers(layers, options),
        open(name) {
          const layer = layers.find((it) => it.title === name);
          if (layer) views.checkLive(layer);
        },
      }),
    checkTensor: (location, tensor) =>
      checks.show({ title: titleOf(location), tab: tensor, tensor, locate: async () => location }),
    checkAll: (location) =>
      models.show({
        title: titleOf(location),
        basis: "weights",
        run: (options) => checkWeights({ location }, options),
        open: (name) => views.checkTensor(location, name),
      }),
  };
  return views;
}

function titleOf(location: Location): string {
  return "path" in location ? vscode.workspace.asRelativePath(location.path) : location.name;
}
