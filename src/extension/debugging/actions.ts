// The commands that change a held run, or take something out of it.
import { join, resolve } from "node:path";
import * as vscode from "vscode";
import type { Action } from "../../debug/controls";
import { globOf, type LayerName } from "../../protocol/debug-wire";
import { linkFreeText } from "../text";
import { type HeldRun, pickDtype } from "./held-run";

export async function act(run: HeldRun, action: Action): Promise<void> {
  void vscode.window.showInformationMessage(linkFreeText(await run.act(action)));
}

export async function promote(run: HeldRun, layer: LayerName | undefined): Promise<void> {
  const title = "Keep in Higher Precision";
  const layers = layer ? [globOf(layer)] : await run.pickLayers(title);
  const dtype = layers && (await pickDtype(title));
  if (layers && dtype) await act(run, { action: "promote", layers, dtype });
}

export async function setLossScale(run: HeldRun): Promise<void> {
  const text = await vscode.window.showInputBox({
    title: "Set Loss Scale",
    prompt: "The loss scale from the next step. The scaler goes on adjusting it",
    placeHolder: "1024",
    validateInput: (typed) =>
      Number(typed) > 0 && Number.isFinite(Number(typed)) ? undefined : "Give a number above 0.",
  });
  if (text) await act(run, { action: "scale", lossScale: Number(text) });
}

export async function exportReproduction(run: HeldRun): Promise<void> {
  const title = "Export Reproduction";
  const { place } = run;
  const choices = [
    {
      label: "With the layer's inputs",
      detail: "Reproduces the call exactly. Writes data that comes from your batch to disk.",
      withBatch: true,
    },
    {
      label: "Without batch data",
      detail: "Only the weights. The inputs are random values of the same range, and may not fail.",
      withBatch: false,
    },
  ];
  const choice = await vscode.window.showQuickPick(choices, { title });
  if (!choice) return;
  const base = vscode.workspace.workspaceFolders?.[0]?.uri.fsPath ?? "";
  const prompt = "The folder for reproduce.py and tensors.safetensors";
  const folder = await vscode.window.showInputBox({
    title,
    prompt,
    value: join(base, "reproduction"),
  });
  if (!folder) return;
  const { withBatch } = choice;
  const asked = { ...place, folder: resolve(base, folder), withBatch };
  const { script } = await run.request("exportReproduction", asked);
  await vscode.window.showTextDocument(vscode.Uri.file(script));
}
