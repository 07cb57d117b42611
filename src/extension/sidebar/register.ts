import type * as vscode from "vscode";
import { Failure } from "../../failure";
import { hasLiveTensors } from "../../node/run/live-layers";
import { type RunSource, storyOfRun } from "../../node/run/source";
import type { Layer } from "../../run/layers";
import { troublesOf } from "../../run/overview";
import { gravestFirst, isFault } from "../../run/run";
import { registerCommands } from "../commands";
import type { DebugSessions } from "../debugging/sessions";
import type { RunCatalog } from "../runs/catalog";
import { checkAllLayers, checkLayer, explainNoLiveTensors, pickLayer } from "../runs/check-layer";
import type { Focus } from "../runs/focus";
import { openSource } from "../runs/navigation";
import type { TensorViews } from "../tensors/register";
import { LayersView } from "./layers-view";
import { RunsView } from "./runs-view";
import { showStatus } from "./status-bar";

interface SidebarParts {
  catalog: RunCatalog;
  sessions: DebugSessions;
  focus: Focus;
  tensorViews: TensorViews;
}

export function registerSidebar(parts: SidebarParts): vscode.Disposable[] {
  const { catalog, sessions, focus } = parts;
  const layers = new LayersView(sessions, focus);
  return [
    new RunsView(catalog, sessions, focus),
    layers,
    showStatus(focus),
    ...registerCommands({
      checkLayer: (layer?: Layer) =>
        chooseAndCheck(layer && layers.latest(layer), layers.selected, parts),
      checkAllLayers: () => checkAllLayers(parts.tensorViews, focus),
      goToFault: () => goToFault(focus.shown?.run),
    }),
  ];
}

/** Opens the line of the overview's cause, or else of the gravest finding that has one. */
async function goToFault(run: RunSource | undefined): Promise<void> {
  const cause = run && troublesOf(run.processes, storyOfRun(run), (it) => run.statusOf(it)).cause;
  const faults = gravestFirst(run?.processes ?? []).filter(isFault);
  const place = [...(cause ? [cause] : []), ...faults]
    .map((it) => ("stages" in it ? it : it.finding))
    .find(({ file }) => file);
  if (!place) throw new Failure("no-fault", "No error, warning or crash in this run names a line.");
  await openSource(place);
}

async function chooseAndCheck(
  given: Layer | undefined,
  selected: Layer | undefined,
  { focus, tensorViews }: SidebarParts,
): Promise<void> {
  const { shown } = focus;
  if (!shown) {
    throw new Failure(
      "no-run",
      "Check Layer needs a running trainer. Start one with Ulpscope: Debug Training Script, or open a .safetensors file to check its tensors.",
    );
  }
  if (!hasLiveTensors(shown)) return explainNoLiveTensors(shown);
  const layers = focus.layersOf(shown.process).all();
  if (layers.length === 0) {
    throw new Failure("no-model", "The trainer has not called a model yet. Try again in a moment.");
  }
  const layer = given ?? (await pickLayer(layers, selected));
  if (layer) await checkLayer(tensorViews, shown, layer);
}
