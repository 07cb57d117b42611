import * as vscode from "vscode";
import { Failure } from "../../failure";
import { describeFinding, describeLane, describeProgress, joinParts } from "../../run/describe";
import type { ProcessState } from "../../run/process";
import { currentRanks, ownFault } from "../../run/run";
import { iconFreeText } from "../text";
import { type Focus, worstRank } from "./focus";

interface RankItem extends vscode.QuickPickItem {
  process?: ProcessState;
}

/** Lets the user choose whose layers and metrics are shown. */
export async function pickRank(focus: Focus): Promise<void> {
  const run = focus.shown?.run;
  const worst = run && worstRank(run);
  if (!run || !worst) throw new Failure("no-run", "There is no run yet to pick a rank of.");

  const ranks = currentRanks(run.processes).map((process): RankItem => {
    const fault = ownFault(process);
    const state = describeProgress(process, run.statusOf(process));
    return {
      label: `$(${fault?.severity ?? "blank"}) ${iconFreeText(describeLane(process))}`,
      description: iconFreeText(
        joinParts([fault && describeFinding(fault), process.start?.host, state]),
      ),
      process,
    };
  });
  const items: RankItem[] = [
    {
      label: "$(pulse) Automatic",
      description: iconFreeText(
        `the rank that failed first, or is nearest to overflow: now ${describeLane(worst)}`,
      ),
    },
    { label: "", kind: vscode.QuickPickItemKind.Separator },
    ...ranks,
  ];
  const options = { placeHolder: "Rank whose layers to show", matchOnDescription: true };
  const chosen = await vscode.window.showQuickPick(items, options);
  if (chosen) focus.pickRank(chosen.process);
}
