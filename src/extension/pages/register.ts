// Sets up the overview and the run page, and does what they ask for.
import * as vscode from "vscode";
import { type FindingRef, PAGE_COMMANDS, type PageRequest, RUN_COMMANDS } from "../../run/pages";
import type { RunFinding } from "../../run/run";
import { registerCommands } from "../commands";
import { checkLayer } from "../runs/check-layer";
import { openCheckpoint, openSource } from "../runs/navigation";
import type { TensorViews } from "../tensors/register";
import { registerExports } from "./exports";
import { type OverviewParts, overviewView } from "./overview";
import { RunPanel } from "./run-page";

interface Parts extends OverviewParts {
  tensorViews: TensorViews;
}

export function registerPages(parts: Parts): vscode.Disposable[] {
  const { extensionUri, focus } = parts;
  const onRequest = (request: PageRequest) => serve(request, runPanel, parts);
  const runPanel: RunPanel = new RunPanel(extensionUri, focus, parts.sessions, onRequest);
  return [
    runPanel,
    vscode.window.registerWebviewViewProvider("ulpscope.overview", overviewView(parts, onRequest)),
    ...registerExports(extensionUri, focus),
    ...registerCommands({
      openRunPage: () => runPanel.open(),
      openDashboard: () => runPanel.open("curves"),
      openFindings: () => runPanel.open("findings"),
      openTimeline: () => runPanel.open("timeline"),
      showProfile: () => runPanel.open("profile"),
      profilePrecision() {
        runPanel.open("profile");
        return runPanel.profiles.profile();
      },
    }),
  ];
}

async function serve(request: PageRequest, runPanel: RunPanel, parts: Parts): Promise<unknown> {
  const { focus, tensorViews, verdicts } = parts;
  const run = focus.shown?.run;
  const find = (ref: FindingRef): RunFinding | undefined => {
    const process = run?.processes.find(({ id }) => id === ref.process);
    const finding = process?.findings.get(ref.id)?.finding;
    return process && finding && { finding, process };
  };

  switch (request.type) {
    case "command": {
      const isRequested = (name: string) => name === request.command;
      const id = `ulpscope.${request.command}`;
      if (RUN_COMMANDS.some(isRequested)) return run && vscode.commands.executeCommand(id, { run });
      return PAGE_COMMANDS.some(isRequested) && vscode.commands.executeCommand(id);
    }
    case "openTab":
      return runPanel.open(request.tab);
    case "profile":
      return runPanel.profiles.serve(request.request);
    case "takeOffer":
      return verdicts.take(request.verdict, request.offer);
    case "openCheckpoint":
      return openCheckpoint(request.path, run);
    case "openLine":
      return openSource(request);
    case "openFinding":
      return runPanel.open("findings", request.finding);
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
