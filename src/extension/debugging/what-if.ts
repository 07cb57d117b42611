import * as vscode from "vscode";
import { describeVerdict, type Verdict } from "../../debug/controls";
import { globOf, type LayerName, type WideDtype } from "../../protocol/debug-wire";
import { shortDtype } from "../../protocol/format";
import { linkFreeText } from "../text";
import { type HeldRun, pickDtype } from "./held-run";

interface Trial {
  /** Absent for a search. */
  layers?: string[];
  dtype: WideDtype;
}

const TITLE = "What If";

/** Replays the held step, gives the verdict, and offers to make a cure last. */
export async function whatIf(run: HeldRun, layer: LayerName | undefined): Promise<void> {
  const trial = layer ? await withDtype([globOf(layer)]) : await chooseTrial(run);
  if (!trial) return;
  const title = trial.layers ? "Replaying the step" : "Searching layers, for up to 2 minutes";
  const verdict: Verdict = await withClock(
    title,
    run.request("whatIf", { ...run.place, ...trial }),
  );

  const keep = `Keep in ${shortDtype(verdict.dtype)}`;
  const skip = "Skip Update and Continue";
  const { layers, alike = [], dtype } = verdict;
  const cures = layers.length > 0;
  const keepAlike = `Keep All ${layers.length + alike.length} Alike and Continue`;
  // A notification has room for the words of two buttons.
  const keeps = [`${keep} and Continue`, alike.length > 0 ? keepAlike : keep];
  const offers = cures ? keeps : verdict.harmful ? [skip] : [];
  const message = linkFreeText(describeVerdict(verdict));
  const choice = await vscode.window.showInformationMessage(
    cures && verdict.harmful ? `${message} Keeping it also skips this spoiled update.` : message,
    ...offers,
  );
  if (!choice) return;
  const kept = choice === keepAlike ? [...layers, ...alike] : layers;
  if (cures) await run.act({ action: "promote", layers: kept.map(globOf), dtype });
  if (verdict.harmful) await run.act({ action: "skip" });
  if (choice !== keep) await run.resume();
}

function withClock<Result>(title: string, work: Promise<Result>): Thenable<Result> {
  const options = { location: vscode.ProgressLocation.Notification, title };
  return vscode.window.withProgress(options, (progress) => {
    let seconds = 0;
    const clock = setInterval(() => progress.report({ message: `${++seconds} s` }), 1000);
    return work.finally(() => clearInterval(clock));
  });
}

async function chooseTrial(run: HeldRun): Promise<Trial | undefined> {
  const items = [
    {
      label: "Find the fewest layers that cure it",
      description: "in float32",
      trial: async (): Promise<Trial> => ({ dtype: "float32" }),
    },
    {
      label: "Find the fewest in bfloat16",
      trial: async (): Promise<Trial> => ({ dtype: "bfloat16" }),
    },
    { label: "Replay all layers…", trial: () => withDtype(["*"]) },
    { label: "Replay chosen layers…", trial: async () => withDtype(await run.pickLayers(TITLE)) },
  ];
  const placeHolder = "Replay this step in higher precision. The run is not changed";
  return (await vscode.window.showQuickPick(items, { title: TITLE, placeHolder }))?.trial();
}

async function withDtype(layers: string[] | undefined): Promise<Trial | undefined> {
  const dtype = layers && (await pickDtype(TITLE));
  return dtype && { layers, dtype };
}
