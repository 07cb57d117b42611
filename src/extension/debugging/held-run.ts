import * as vscode from "vscode";
import { DEBUG_TYPE } from "../../debug/configuration";
import type { Action, Place } from "../../debug/controls";
import type { ArgumentsOf, CustomRequest } from "../../debug/requests";
import { Failure } from "../../failure";
import type { RunSource } from "../../node/run/source";
import { globOf, type LayerName, type WideDtype } from "../../protocol/debug-wire";
import { describeDtypes, joinParts } from "../../run/describe";
import { type Layer, layerTitle } from "../../run/layers";
import type { Focus } from "../runs/focus";
import { iconFreeText } from "../text";
import type { DebugSessions } from "./sessions";

/** The stop that a command is meant for. Its requests are refused once that stop is over. */
export class HeldRun {
  private constructor(
    readonly session: vscode.DebugSession,
    private readonly focus: Focus,
    private readonly stop: string,
  ) {}

  /** The stop of `run`, or else of the active session, or else of the run that is shown. */
  static async now(sessions: DebugSessions, focus: Focus, run?: RunSource): Promise<HeldRun> {
    // A Python debugger's session may be the active one.
    const { activeDebugSession: active } = vscode.debug;
    const meant = run ?? focus.shown?.run;
    const session = !run && active?.type === DEBUG_TYPE ? active : meant && sessions.of(meant);
    if (!session) throw new Failure("not-attached", "Attach to the run first, and pause it.");
    return new HeldRun(session, focus, (await session.customRequest("heldStop", {})).stop);
  }

  /** The frame that is selected in the Call Stack view. */
  get place(): Place {
    const item = vscode.debug.activeStackItem;
    if (item?.session.id !== this.session.id) return {};
    return { threadId: item.threadId, frameId: "frameId" in item ? item.frameId : undefined };
  }

  async request<Name extends CustomRequest>(name: Name, args: ArgumentsOf<Name>) {
    return this.session.customRequest(name, { ...args, stop: this.stop });
  }

  async act(action: Action): Promise<string> {
    return (await this.request("act", action)).message;
  }

  async resume(): Promise<void> {
    await this.request("resume", {});
  }

  /** As globs. Undefined if the user backs out. */
  async pickLayers(title: string): Promise<string[] | undefined> {
    const { shown } = this.focus;
    const layers = shown ? this.focus.layersOf(shown.process).all() : [];
    const items = layers.map((layer: Layer) => ({
      label: iconFreeText(layerTitle(layer)),
      description: iconFreeText(
        joinParts([layer.class, layer.measures && describeDtypes(layer.measures)]),
      ),
      layer: layer as LayerName,
    }));
    const options = { title, canPickMany: true, matchOnDescription: true } as const;
    const picked = await vscode.window.showQuickPick(items, options);
    return picked?.length ? picked.map(({ layer }) => globOf(layer)) : undefined;
  }
}

export async function pickDtype(title: string): Promise<WideDtype | undefined> {
  const items = [
    { label: "float32" as const, description: "more range and more digits" },
    { label: "bfloat16" as const, description: "float32's range, at 16 bits' speed" },
  ];
  return (await vscode.window.showQuickPick(items, { title }))?.label;
}

/** A menu passes its row, the toolbar its session, and the palette nothing. */
export function layerIn(argument: unknown): LayerName | undefined {
  const { model, module } = (argument ?? {}) as Partial<LayerName>;
  return typeof model === "string" && typeof module === "string" ? { model, module } : undefined;
}
