import type * as vscode from "vscode";

export interface LiveTensors {
  title: string;
  /** Resolves to safetensors bytes. May wait for the trainer's next step. */
  load(signal: AbortSignal): Promise<Uint8Array>;
}

export interface TensorViews {
  checkLive(tensors: LiveTensors): void;
}

export function registerTensorViews(_context: vscode.ExtensionContext): TensorViews {
  return { checkLive() {} };
}
