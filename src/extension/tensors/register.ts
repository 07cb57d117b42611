import * as vscode from "vscode";
import type { Location } from "../../node/tensors/location";
import { runJob } from "../../node/tensors/run-job";
import { CheckPanel } from "./check-panel";

export interface LiveTensors {
  title: string;
  /** Resolves to safetensors bytes. May wait for the trainer's next step. */
  load(signal: AbortSignal): Promise<Uint8Array>;
}

export interface TensorViews {
  checkLive(tensors: LiveTensors): void;
  checkTensor(location: Location, tensor: string): void;
}

export function registerTensorViews(context: vscode.ExtensionContext): TensorViews {
  const checks = new CheckPanel(context.extensionUri);
  context.subscriptions.push(checks);

  return {
    checkTensor: (location, tensor) =>
      checks.show({
        title: "path" in location ? vscode.workspace.asRelativePath(location.path) : location.name,
        tab: tensor,
        async run(options) {
          options.onProgress(0);
          const { reports } = await runJob("report", { location, tensor }, options);
          return { tensors: reports };
        },
      }),
    checkLive: (live) =>
      checks.show({
        title: live.title,
        tab: live.title,
        async run(options) {
          const location = { name: "The layer's capture", bytes: await live.load(options.signal) };
          options.onProgress(0);
          const { metadata, reports } = await runJob("report", { location }, options);
          return {
            step: metadata.get("step"),
            note: metadata.get("note"),
            tensors: reports.map((it) => ({ ...it, note: metadata.get(`note:${it.name}`) })),
          };
        },
      }),
  };
}
