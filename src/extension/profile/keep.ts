// Keep in fp32: in the live run, by promoting the line's layers, or for good, by editing the line.
import * as vscode from "vscode";
import { Failure } from "../../failure";
import { hasLiveTensors } from "../../node/run/live-layers";
import { globOf } from "../../protocol/debug-wire";
import { counted } from "../../protocol/format";
import type { Profile, ProfileLine, SourceLine } from "../../protocol/profile";
import {
  castInFloat32,
  describeGain,
  isSameLine,
  layersOfLine,
  lineTitle,
} from "../../run/profile";
import { HeldRun } from "../debugging/held-run";
import type { DebugSessions } from "../debugging/sessions";
import type { Focus, Shown } from "../runs/focus";
import { openSource } from "../runs/navigation";
import { iconFreeText, linkFreeText } from "../text";

const POLL_MS = 200;

interface Live {
  shown: Shown;
  focus: Focus;
  sessions: DebugSessions;
  /** Profiles the next step, which shows what the change gained. */
  measure(): Promise<void>;
}

interface Choice extends vscode.QuickPickItem {
  take(): Thenable<unknown>;
}

/** Opens the line in another group than the page's, so that both stay in view. */
export async function openBeside(source: SourceLine): Promise<void> {
  const isShown = vscode.window.visibleTextEditors[0]?.viewColumn;
  await openSource(source, isShown ?? vscode.ViewColumn.Beside);
}

export async function keepInFloat32(
  profile: Profile,
  source: SourceLine,
  live: Live,
): Promise<void> {
  const line = profile.lines.find((it) => isSameLine(it, source));
  if (!line) return;
  // A live run on another machine can be changed without its source.
  const editor = await openBeside(source).then(
    () => vscode.window.activeTextEditor,
    () => undefined,
  );
  const title = `With ${lineTitle(line)} in fp32: ${describeGain(profile, line)}`;
  const choices = [editor && edit(editor, line), promotion(profile, line, live), advice(line)];
  const items = choices.filter((it) => it !== undefined);
  await (await vscode.window.showQuickPick(items, { title }))?.take();
}

function edit(editor: vscode.TextEditor, line: ProfileLine): Choice | undefined {
  if (line.line > editor.document.lineCount) return undefined;
  const { text, range } = editor.document.lineAt(line.line - 1);
  const edited = castInFloat32(text, line);
  if (edited === undefined) return undefined;
  return {
    label: "Change the cast in the source",
    description: "for the next run",
    detail: iconFreeText(edited.trim()),
    take: () => editor.edit((builder) => builder.replace(range, edited)),
  };
}

function promotion(profile: Profile, line: ProfileLine, live: Live): Choice | undefined {
  const layers = layersOfLine(profile, line);
  const [first] = layers;
  if (!first || !hasLiveTensors(live.shown)) return undefined;
  const name = layers.length > 1 ? counted(layers.length, "layer") : `layer ${first.module}`;
  return {
    label: iconFreeText(`Keep ${name} in fp32 in this run`),
    description: "from the next step",
    detail: "The whole layer runs in fp32. The next step is profiled, to show the gain.",
    async take() {
      const wasRunning = !live.shown.process.stop;
      const run = await held(live);
      if (!run) return;
      try {
        const action = { action: "promote", layers: layers.map(globOf), dtype: "float32" } as const;
        void vscode.window.showInformationMessage(linkFreeText(await run.act(action)));
        await live.measure();
      } finally {
        if (wasRunning) await run.resume();
      }
    },
  };
}

/** A run is changed only at a stop, so one that is running is paused for it. */
function held({ shown, sessions, focus }: Live): Thenable<HeldRun | undefined> {
  const options = {
    location: vscode.ProgressLocation.Notification,
    title: "Waiting for the end of the step",
    cancellable: true,
  };
  return vscode.window.withProgress(options, async (_, token) => {
    await sessions.attach(shown.run);
    let isPausing = false;
    while (!token.isCancellationRequested) {
      const run = await HeldRun.now(sessions, focus, shown.run).catch(() => undefined);
      if (run) return run;
      if (!hasLiveTensors(shown)) throw new Failure("not-running", "The run has ended.");
      if (!isPausing && !shown.process.stop) {
        const paused = sessions.of(shown.run)?.customRequest("pause", { threadId: 1 });
        isPausing = await Promise.resolve(paused).then(
          () => paused !== undefined,
          () => false,
        );
      }
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
    return undefined;
  });
}

function advice({ ops }: ProfileLine): Choice {
  const detail = ops.some((op) => op.startsWith("the cast of"))
    ? "Keep the buffer out of this cast, or put its float32 values back afterwards."
    : "Call .float() on its operands, and turn autocast off around a matrix product.";
  return { label: "Edit the line yourself", detail, take: async () => {} };
}
