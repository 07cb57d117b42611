import * as vscode from "vscode";
import { runJob } from "../../node/tensors/run-job";
import { CheckPanel } from "./check-panel";
import { CheckpointEditor } from "./checkpoint-editor";

export interface LiveTensors {
  title: string;
  /** Resolves to safetensors bytes. May wait for the trainer's next step. */
  load(signal: AbortSignal): Promise<Uint8Array>;
}

export interface TensorViews {
  checkLive(tensors: LiveTensors): void;
}

export function registerTensorViews(context: vscode.ExtensionContext): TensorViews {
  const checks = new CheckPanel(context.extensionUri);
  const editor = new CheckpointEditor(context.extensionUri, (path, tensor) =>
    checks.show({
      title: vscode.workspace.asRelativePath(path),
      tab: tensor,
      async run(options) {
        options.onProgress(0);
        const { reports } = await runJob("report", { location: { path }, tensor }, options);
        return { tensors: reports };
      },
    }),
  );
  context.subscriptions.push(
    checks,
    vscode.window.registerCustomEditorProvider("ulpscope.checkpoint", editor, {
      // Statistics of a large file take too long to work out again at each change of tab.
      webviewOptions: { retainContextWhenHidden: true },
    }),
  );

  return {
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
