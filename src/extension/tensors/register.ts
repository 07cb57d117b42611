import * as vscode from "vscode";
import { checkWeights, liveLocation } from "../../node/tensors/check-threads";
import { checkLiveModel, withLayerEffects } from "../../node/tensors/live-effects";
import type { LiveTensors } from "../../node/tensors/live-layers";
import type { Location } from "../../node/tensors/location";
import { follow } from "../checkpoints/saves";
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
    checkLive: ({ title, load, trainer }) =>
      checks.show({
        title,
        tab: title,
        locate: async (signal) => liveLocation(await load(signal)),
        addEffects:
          trainer &&
          ((layer, signal) => withLayerEffects(layer, trainer, models.question.budget, signal)),
      }),
    checkAllLive: (title, layers) =>
      models.show({
        title,
        basis: "products",
        run: (options, question) => checkLiveModel(layers, question, options),
        open(name) {
          const layer = layers.find((it) => it.title === name);
          if (layer) views.checkLive(layer);
        },
      }),
    checkTensor(location, tensor) {
      const { file, current } = followed(location);
      checks.show({
        title: titleOf(location),
        tab: tensor,
        tensor,
        file,
        async locate() {
          await file?.mark();
          return current();
        },
      });
    },
    checkAll(location) {
      const { file, current } = followed(location);
      models.show({
        title: titleOf(location),
        basis: "weights",
        file,
        async run(options) {
          await checkWeights({ location: current() }, options);
          return undefined;
        },
        open: (name) => views.checkTensor(current(), name),
      });
    },
  };
  return views;
}

function followed(location: Location) {
  const file = "path" in location ? follow(location.path) : undefined;
  return { file, current: (): Location => (file ? { path: file.path } : location) };
}

function titleOf(location: Location): string {
  return "path" in location ? vscode.workspace.asRelativePath(location.path) : location.name;
}
