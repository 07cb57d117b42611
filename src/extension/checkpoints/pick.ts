// Asks which row of the Checkpoints view a command is meant for.
import * as vscode from "vscode";
import { Failure } from "../../failure";
import { iconFreeText } from "../text";
import { labelOf, type Series, type Shelf } from "./shelf";

export async function pickSeries(shelf: Shelf, suits = (_series: Series) => true) {
  await shelf.look();
  const items = shelf.series.filter(suits).map((series) => ({
    label: iconFreeText(series.title),
    description: series.folder && iconFreeText(series.folder),
    series,
  }));
  return (await pick(items, "Run or folder", "There is no such series of checkpoints."))?.series;
}

/** A checkpoint that has one before it. */
export async function pickLater(shelf: Shelf) {
  await shelf.look();
  const items = shelf.series.flatMap((series) =>
    series.checkpoints
      .slice(1)
      .reverse()
      .map((checkpoint) => ({
        label: iconFreeText(labelOf(checkpoint, series)),
        description: iconFreeText(series.title),
        series,
        checkpoint,
      })),
  );
  return pick(items, "Checkpoint to compare with the one before it", "It takes two checkpoints.");
}

async function pick<Item extends vscode.QuickPickItem>(
  items: Item[],
  placeHolder: string,
  ifNone: string,
): Promise<Item | undefined> {
  if (items.length > 0) return vscode.window.showQuickPick(items, { placeHolder });
  throw new Failure(
    "no-checkpoint",
    `${ifNone} Show a run that saves them, or use Watch Checkpoint Folder.`,
  );
}
