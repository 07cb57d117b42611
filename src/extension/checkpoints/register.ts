import { statSync } from "node:fs";
import { basename, dirname } from "node:path";
import * as vscode from "vscode";
import { Failure } from "../../failure";
import { hasLiveTensors } from "../../node/run/live-layers";
import { registerCommands } from "../commands";
import type { Focus } from "../runs/focus";
import type { TensorViews } from "../tensors/register";
import { iconFreeText, linkFreeText } from "../text";
import { pickLater, pickSeries } from "./pick";
import { Session, type SessionHost } from "./session";
import { labelOf, type Series, type Shelf } from "./shelf";
import { inTrainer, ofDocument, onDisk, onHub, type Source } from "./sources";
import { CheckpointsView, type SeriesRow } from "./view";

const EDITOR = "ulpscope.checkpoint";
// Statistics of a large file take too long to work out again at each change of tab.
const RETAINED = { retainContextWhenHidden: true };

export function registerCheckpoints(
  context: vscode.ExtensionContext,
  focus: Focus,
  tensorViews: TensorViews,
  shelf: Shelf,
): vscode.Disposable[] {
  const host: SessionHost = {
    extensionUri: context.extensionUri,
    tensorViews,
    pickOther: (source) => pickOther(source, shelf, focus),
  };
  const panels = new Map<string, vscode.WebviewPanel>();

  /** For what is no document: a folder, a trainer's memory, the Hub, or a comparison. */
  function show(source: Source, baseline?: Source): void {
    const key = `${source.path ?? source.title} ${baseline?.title}`;
    // A file is followed as it changes, but a trainer has to be listed again.
    if (source.path === undefined || baseline) panels.get(key)?.dispose();
    const open = panels.get(key);
    if (open) {
      open.reveal();
      return;
    }
    const tab = [baseline, source].flatMap((it) => (it ? basename(it.title) : [])).join(" ↔ ");
    const panel = vscode.window.createWebviewPanel(
      "ulpscope.checkpointPanel",
      tab,
      vscode.ViewColumn.Active,
      RETAINED,
    );
    panels.set(key, panel);
    panel.onDidDispose(() => panels.delete(key));
    new Session(host, panel, source, baseline);
  }

  async function open(uri: vscode.Uri): Promise<void> {
    const isFolder =
      uri.scheme === "file" && statSync(uri.fsPath, { throwIfNoEntry: false })?.isDirectory();
    if (isFolder) show(onDisk(uri.fsPath));
    else await vscode.commands.executeCommand("vscode.openWith", uri, EDITOR);
  }

  const editor: vscode.CustomReadonlyEditorProvider = {
    openCustomDocument: (uri) => ({ uri, dispose() {} }),
    resolveCustomEditor: ({ uri }, panel) => void new Session(host, panel, ofDocument(uri)),
  };

  return [
    new CheckpointsView(shelf, focus),
    vscode.window.registerCustomEditorProvider(EDITOR, editor, { webviewOptions: RETAINED }),
    ...registerCommands({
      async openAsCheckpoint(given?: unknown) {
        const uri = given instanceof vscode.Uri ? given : await browse(await pickKind());
        if (uri) await open(uri);
      },
      async openHubModel() {
        const prompt = "Lists a model's tensors from its headers on the Hugging Face Hub.";
        const name = (
          await vscode.window.showInputBox({ prompt, placeHolder: "org/model" })
        )?.trim();
        if (name) show(onHub(`hf://${name.replace(/^(hf:\/\/|https:\/\/huggingface\.co\/)/, "")}`));
      },
      openTrainerState() {
        if (!focus.shown || !hasLiveTensors(focus.shown)) {
          throw new Failure("not-training", "No run is training. Start one, or open a checkpoint.");
        }
        show(inTrainer(focus.shown));
      },
      async watchCheckpoints(given?: unknown) {
        const uri = given instanceof vscode.Uri ? given : await browse("Folder");
        if (!uri) return;
        await shelf.setWatched(uri.fsPath, true);
        await vscode.commands.executeCommand("ulpscope.checkpoints.focus");
      },
      // The palette passes no row, and nor does a row's button while the view is being redrawn.
      async unwatchCheckpoints(given?: SeriesRow) {
        const series = given?.series ?? (await pickSeries(shelf, ({ folder }) => Boolean(folder)));
        if (series?.folder) await shelf.setWatched(series.folder, false);
      },
      async compareWithPrevious(given?: SeriesRow) {
        const { series, checkpoint } = given ?? (await pickLater(shelf)) ?? {};
        const previous =
          checkpoint && series?.checkpoints[series.checkpoints.indexOf(checkpoint) - 1];
        if (previous) show(onDisk(checkpoint.path), onDisk(previous.path));
      },
      async findLastClean(given?: SeriesRow) {
        const series = given?.series ?? (await pickSeries(shelf));
        const path = series && (await findLastClean(shelf, series));
        if (path) await open(vscode.Uri.file(path));
      },
    }),
  ];
}

async function findLastClean(shelf: Shelf, series: Series): Promise<string | undefined> {
  const work = new AbortController();
  const options = {
    location: vscode.ProgressLocation.Notification,
    title: "Auditing checkpoints, newest first",
    cancellable: true,
  };
  const found = await vscode.window.withProgress(options, (_progress, token) => {
    token.onCancellationRequested(() => work.abort());
    return shelf.findLastClean(series, { signal: work.signal });
  });
  if (!found && !work.signal.aborted) {
    const { title, checkpoints, missing } = series;
    const verdict =
      checkpoints.length > 0
        ? `No checkpoint of ${title} is clean.`
        : `No checkpoint of ${title} was found.`;
    const others = missing > 0 ? ` Not audited: ${missing} deleted or elsewhere.` : "";
    void vscode.window.showWarningMessage(linkFreeText(verdict + others));
  }
  return found?.path;
}

type Kind = "File" | "Folder";

/** On Windows and Linux one dialog cannot choose both. */
function pickKind(): Thenable<Kind | undefined> {
  return vscode.window.showQuickPick(["File", "Folder"], {
    placeHolder: "Is the checkpoint a file or a folder?",
  }) as Thenable<Kind | undefined>;
}

async function browse(kind: Kind | undefined, near?: string): Promise<vscode.Uri | undefined> {
  if (!kind) return undefined;
  const chosen = await vscode.window.showOpenDialog({
    canSelectFiles: kind === "File",
    canSelectFolders: kind === "Folder",
    defaultUri: near === undefined ? undefined : vscode.Uri.file(dirname(near)),
  });
  return chosen?.[0];
}

async function pickOther(
  source: Source,
  shelf: Shelf,
  { shown }: Focus,
): Promise<Source | undefined> {
  const known = shelf.series.flatMap((series) =>
    series.checkpoints
      .filter(({ path }) => path !== source.path)
      .reverse()
      .map((it) => ({
        label: iconFreeText(labelOf(it, series)),
        description: iconFreeText(series.title),
        choose: async () => onDisk(it.path),
      })),
  );
  const memory =
    shown && hasLiveTensors(shown) && source.path !== undefined
      ? [{ label: "The trainer's state in memory", choose: async () => inTrainer(shown) }]
      : [];
  const elsewhere = (["File", "Folder"] as const).map((kind) => ({
    label: `Another ${kind.toLowerCase()}…`,
    async choose() {
      const uri = await browse(kind, source.path);
      return uri && onDisk(uri.fsPath);
    },
  }));
  const picked = await vscode.window.showQuickPick([...memory, ...known, ...elsewhere], {
    placeHolder: "Compare with",
  });
  return picked?.choose();
}
