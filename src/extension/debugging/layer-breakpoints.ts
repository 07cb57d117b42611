import * as vscode from "vscode";
import { LAYER_PREFIX } from "../../debug/configuration";
import { exactGlob, globOf, type LayerName } from "../../protocol/debug-wire";

/** Sets a breakpoint on each layer or, if they all have one, takes those away. */
export async function breakOnLayer(given?: LayerName | LayerName[]): Promise<void> {
  const names = (given ? [given].flat().map(shortGlob) : await askForGlob()).map(
    (glob) => LAYER_PREFIX + glob,
  );
  const existing = vscode.debug.breakpoints
    .filter((it) => it instanceof vscode.FunctionBreakpoint)
    .filter(({ functionName }) => names.includes(functionName));
  const missing = names.filter((name) => !existing.some((it) => it.functionName === name));
  if (missing.length > 0) {
    vscode.debug.addBreakpoints(missing.map((name) => new vscode.FunctionBreakpoint(name)));
  } else {
    vscode.debug.removeBreakpoints(existing);
  }
  // The Breakpoints view is seldom open beside the Layers view.
  const what = names.length === 1 ? "Layer breakpoint" : "Layer breakpoints";
  const done = missing.length > 0 ? "set" : "removed";
  if (names.length > 0)
    vscode.window.setStatusBarMessage(`$(debug-breakpoint) ${what} ${done}`, 4000);
}

/** The globs of the layer breakpoints that are turned on. */
export function layerBreakpoints(): string[] {
  return vscode.debug.breakpoints
    .filter((it) => it instanceof vscode.FunctionBreakpoint)
    .filter(({ enabled, functionName }) => enabled && functionName.startsWith(LAYER_PREFIX))
    .map(({ functionName }) => functionName.slice(LAYER_PREFIX.length).trim());
}

/** People read and edit these names, so the model's is there only for the model itself. */
function shortGlob(layer: LayerName): string {
  return layer.module ? exactGlob(layer.module) : globOf(layer);
}

async function askForGlob(): Promise<string[]> {
  const glob = await vscode.window.showInputBox({
    title: "Break on Layer",
    prompt: "A layer's path, a glob or a class. Add a condition in the Breakpoints view",
    placeHolder: "blocks.*.mlp.down",
  });
  return glob?.trim() ? [glob.trim()] : [];
}
