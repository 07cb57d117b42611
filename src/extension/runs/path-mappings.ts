import { resolve } from "node:path";
import * as vscode from "vscode";
import type { PathMapping } from "../../debug/source-files";
import { withFolder } from "../debugging/python";

/** The setting `ulpscope.pathMappings`, with each local root made absolute. */
export function configuredMappings(
  folder = vscode.workspace.workspaceFolders?.[0]?.uri,
): PathMapping[] {
  const base = folder?.fsPath ?? "";
  return vscode.workspace
    .getConfiguration("ulpscope", folder)
    .get<PathMapping[]>("pathMappings", [])
    .map((it) => ({ ...it, localRoot: resolve(base, withFolder(it.localRoot ?? "", base)) }));
}
