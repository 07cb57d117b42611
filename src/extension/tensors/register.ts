import * as vscode from "vscode";
import { checkWeights, liveLocation } from "../../node/tensors/check-threads";
import { checkLiveLayers, type LiveTensors } from "../../node/tensors/live-layers";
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
        run: (options) => checkWeights({ location: current() }, options),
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
