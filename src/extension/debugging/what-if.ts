import { randomUUID } from "node:crypto";
import * as vscode from "vscode";
import { nameVerdict, type Verdict } from "../../debug/controls";
import { globOf, type LayerName, type WideDtype } from "../../protocol/debug-wire";
import { shortDtype } from "../../protocol/format";
import { type HeldRun, pickDtype } from "./held-run";
import type { Offer, Verdicts } from "./verdicts";

interface Trial {
  /** Absent for a search. */
  layers?: string[];
  dtype: WideDtype;
}

const TITLE = "What If";

/** Replays the held step, gives the verdict, and offers to make a cure last. */
export async function whatIf(
  run: HeldRun,
  layer: LayerName | undefined,
  verdicts: Verdicts,
): Promise<void> {
  const trial = layer ? await withDtype([globOf(layer)]) : await chooseTrial(run);
  if (!trial) return;
  const title = trial.layers ? "Replaying the step" : "Searching layers, for up to 2 minutes";
  const verdict: Verdict = await withClock(
    title,
    run.request("whatIf", { ...run.place, ...trial }),
  );

  // The user may have continued during the replays.
  await run.request("heldStop", {});
  const name = nameVerdict(verdict);
  const message = `${name}${verdict.verdict === "precision" ? " is the cause" : ""}. ${verdict.message}`;
  const skipsToo = verdict.layers.length > 0 && verdict.harmful;
  await verdicts.show({
    id: randomUUID(),
    session: run.session,
    name,
    message: skipsToo ? `${message} Keeping it there also skips this update.` : message,
    offers: offersFor(verdict, run),
  });
}

function offersFor({ layers, alike = [], dtype, harmful }: Verdict, run: HeldRun): Offer[] {
  const offer = (label: string, kept: LayerName[], goesOn: boolean): Offer => ({
    label,
    async take() {
      if (kept.length > 0) await run.act({ action: "promote", layers: kept.map(globOf), dtype });
      if (harmful) await run.act({ action: "skip" });
      if (goesOn) await run.resume();
    },
  });
  if (layers.length === 0) return harmful ? [offer("Skip Update and Continue", [], true)] : [];
  const keep = `Keep in ${shortDtype(dtype)}`;
  const all = [...layers, ...alike];
  // A notification has room for the words of two buttons.
  return [
    offer(`${keep} and Continue`, layers, true),
    alike.length > 0
      ? offer("Keep in All Blocks and Continue", all, true)
      : offer(keep, layers, false),
  ];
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
