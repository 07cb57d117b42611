// How one layer looks in the Layers view.
import * as vscode from "vscode";
import { counted, formatShape, shortDtype } from "../../protocol/format";
import { describeRecordedRecipe } from "../../quantize/layer/plans";
import {
  describeDtypes,
  describeHeadroom,
  describeHealth,
  describeValues,
  joinParts,
} from "../../run/describe";
import { headroomBits } from "../../run/headroom";
import type { Health } from "../../run/health";
import { type Layer, layerTitle, tensorsOf } from "../../run/layers";
import { TIGHT_BITS } from "../../run/run";
import { markdownText } from "../text";
import { icon } from "./icon";

/** The same for a layer whenever it is measured, so that it stays open and selected. */
function layerId({ model, module }: Layer): string {
  return JSON.stringify([model, module]);
}

export interface LayerMarks {
  /** The rank has failed, or steps went unchecked, so a clean measure does not vouch for it. */
  isInDoubt: boolean;
  hasBreakpoint: boolean;
}

export function layerItem(layer: Layer, { isInDoubt, hasBreakpoint }: LayerMarks): vscode.TreeItem {
  const { name, measures, health, children, parent } = layer;
  const { None, Expanded, Collapsed } = vscode.TreeItemCollapsibleState;
  const dtypes = measures && describeDtypes(measures);
  const state = health.kind === "clear" ? tightHeadroom(layer) : describeHealth(health);
  const description = joinParts([
    // A narrow sidebar cuts off the end.
    hasBreakpoint && "◆ breakpoint",
    ...(health.kind === "unmeasured" ? [dtypes, state] : [state, dtypes]),
    layer.class !== name && layer.class,
  ]);
  const spoken = joinParts([layerTitle(layer), description]);
  return {
    id: layerId(layer),
    label: name,
    description,
    iconPath: healthIcon(isInDoubt && health.kind === "clear" ? { kind: "unmeasured" } : health),
    contextValue: isCallable(layer) ? "layer" : "container",
    collapsibleState: children.length === 0 ? None : parent ? Collapsed : Expanded,
    accessibilityInformation: { label: spoken },
  };
}

/** A ModuleList and its like are never called and own no parameters, so they have no tensors. */
function isCallable({ measures, children }: Layer): boolean {
  return children.length === 0 || (measures !== undefined && tensorsOf(measures).length > 0);
}

function tightHeadroom({ measures }: Layer): string | undefined {
  const bits = Math.min(...(measures?.outputs ?? []).flatMap((out) => headroomBits(out) ?? []));
  return bits < TIGHT_BITS ? `${bits.toFixed(1)} bits from overflow` : undefined;
}

function healthIcon(health: Health): vscode.ThemeIcon {
  switch (health.kind) {
    case "faulty":
    case "contains": {
      const severity = health.finding.severity === "error" ? "error" : "warning";
      const shape = health.kind === "faulty" ? severity : "arrow-circle-down";
      return icon(shape, `list.${severity}Foreground`);
    }
    case "affected":
      // One NaN in the loss reaches every gradient, and a tree all in yellow would hide the path.
      return health.where === "gradient"
        ? icon("circle-filled", "disabledForeground")
        : icon("circle-filled", "list.warningForeground");
    case "tolerated":
      return icon("circle-outline");
    case "promoted":
      return icon("arrow-circle-up", "charts.blue");
    case "clear":
      return icon("check", "charts.green");
    case "unmeasured":
      return icon("dash", "disabledForeground");
  }
}

export function layerTooltip(layer: Layer): vscode.MarkdownString {
  const { measures, parameterCount, step } = layer;
  const facts = joinParts([
    layer.class,
    parameterCount && counted(parameterCount, "parameter"),
    measures?.compute &&
      `computes in ${measures.recipe ? describeRecordedRecipe(measures.recipe) : shortDtype(measures.compute)}`,
    measures?.tokensPerExpert && `tokens per expert: ${measures.tokensPerExpert.join(", ")}`,
  ]);
  const rows = (measures ? tensorsOf(measures) : []).map((tensor) => [
    tensor.name,
    shortDtype(tensor.dtype),
    formatShape(tensor.shape),
    describeValues(tensor),
    describeHeadroom(tensor) ?? "",
  ]);
  const headroom = rows.some((cells) => cells.at(-1)) ? "Headroom" : "";
  const table = [
    `| Step ${step} | Dtype&emsp;| Shape | Values | ${headroom} |`,
    "|:--|:--|:--|:--|--:|",
    // A hover's table has no space between its columns.
    ...rows.map((cells) => `| ${cells.map(markdownText).join("&emsp;| ")} |`),
  ];
  const paragraphs = [
    `**${markdownText(layerTitle(layer))}** · ${markdownText(facts)}`,
    ...explain(layer.health).map(markdownText),
    rows.length > 0 ? table.join("\n") : "",
  ];
  return new vscode.MarkdownString(paragraphs.join("\n\n"));
}

function explain(health: Health): string[] {
  switch (health.kind) {
    case "faulty":
    case "contains":
      return [health.finding.message, `Fix: ${health.finding.fix}`];
    case "affected":
      return ["It holds NaN on a step where a fault began elsewhere."];
    case "tolerated":
      return ["It holds NaN, and no fault was found on that step. A skipped step can do that."];
    case "promoted":
      return [`It is kept in ${health.dtype} until this process ends. The script is unchanged.`];
    case "clear":
      return [];
    case "unmeasured":
      return ["Its output has not been measured, so nothing is known of its health."];
  }
}
