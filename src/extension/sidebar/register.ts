import * as vscode from "vscode";
import { Failure } from "../../failure";
import type { Layer } from "../../run/layers";
import type { FindingRef, PageRequest } from "../../run/pages";
import { gravestFirst, isFault, type RunFinding } from "../../run/run";
import { registerCommands } from "../commands";
import type { DebugSessions } from "../debugging/sessions";
import type { Verdicts } from "../debugging/verdicts";
import type { RunCatalog } from "../runs/catalog";
import {
  checkAllLayers,
  checkLayer,
  explainNoLiveTensors,
  hasLiveTensors,
  pickLayer,
} from "../runs/check-layer";
import type { Focus } from "../runs/focus";
import { openCheckpoint, openSource } from "../runs/navigation";
import type { TensorViews } from "../tensors/register";
import { LayersView } from "./layers-view";
import { dashboardPage, findingsPage } from "./page-content";
import { RunPage } from "./run-page";
import { RunsView } from "./runs-view";
import { showStatus } from "./status-bar";
import { registerTimeline } from "./timeline";

interface SidebarParts {
  extensionUri: vscode.Uri;
  catalog: RunCatalog;
  sessions: DebugSessions;
  focus: Focus;
  tensorViews: TensorViews;
  verdicts: Verdicts;
}

export function registerSidebar(parts: SidebarParts): vscode.Disposable[] {
  const { extensionUri, catalog, sessions, focus, verdicts } = parts;
  const layers = new LayersView(sessions, focus);
  const page = { extensionUri, focus, onRequest: (request: PageRequest) => serve(request, parts) };
  const dashboard = new RunPage({ ...page, name: "dashboard", contentOf: dashboardPage });
  const findings = new RunPage({
    ...page,
    name: "findings",
    onDidChange: verdicts.onDidChange,
    contentOf: (shown) => {
      const isOfRun = verdicts.current?.session === sessions.of(shown.run);
      return findingsPage(shown, focus, isOfRun ? verdicts.current : undefined);
    },
  });

  return [
    new RunsView(catalog, sessions, focus),
    layers,
    vscode.window.registerWebviewViewProvider("ulpscope.findings", findings),
    vscode.window.registerWebviewViewProvider("ulpscope.dashboard", dashboard),
    ...registerTimeline(extensionUri, focus, page.onRequest),
    showStatus(focus),
    ...registerCommands({
      checkLayer: (layer?: Layer) =>
        chooseAndCheck(layer && layers.latest(layer), layers.selected, parts),
      checkAllLayers: () => checkAllLayers(parts.tensorViews, focus),
      async goToFault() {
        const faults = gravestFirst(focus.shown?.run.processes ?? []).filter(isFault);
        const fault = faults.find(({ finding }) => finding.file);
        if (!fault) throw new Failure("no-fault", "No error or warning in this run names a line.");
        await openSource(fault.finding);
      },
      openDashboard: () => dashboard.openFullSize("ulpscope.fullDashboard", "Dashboard"),
    }),
  ];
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

async function serve(request: PageRequest, parts: SidebarParts): Promise<unknown> {
  const { focus, tensorViews, verdicts } = parts;
  const run = focus.shown?.run;
  const find = (ref: FindingRef): RunFinding | undefined => {
    const process = run?.processes.find(({ id }) => id === ref.process);
    const finding = process?.findings.get(ref.id)?.finding;
    return process && finding && { finding, process };
  };

  switch (request.type) {
    case "launch":
    case "openRunFolder":
    case "openTimeline":
    case "exportReport":
    case "exportTrace":
      return vscode.commands.executeCommand(`ulpscope.${request.type}`);
    case "takeOffer":
      return verdicts.take(request.verdict, request.offer);
    case "openCheckpoint":
      return openCheckpoint(request.path, run);
    case "openLine":
      return openSource(request);
    case "openFinding": {
      await vscode.commands.executeCommand("ulpscope.findings.focus");
      const found = find(request.finding);
      return found && openSource(found.finding);
    }
    case "openSource": {
      const found = find(request.finding);
      return found && openSource(found.finding);
    }
    case "checkLayer": {
      const found = find(request.finding);
      const layer = found && focus.layersOf(found.process).named(found.finding);
      return run && layer && checkLayer(tensorViews, { run, process: found.process }, layer);
    }
    default:
      return undefined;
  }
}
