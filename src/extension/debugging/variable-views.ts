// Opens a row of the Variables or the Watch view in the tensor viewer, or in Check Layer.
import * as vscode from "vscode";
import type { Subject } from "../../debug/stop/variables";
import { Failure } from "../../failure";
import type { ProbeClient } from "../../node/run/client";
import type { Location } from "../../node/tensors/location";
import { Session } from "../checkpoints/session";
import type { RunCatalog } from "../runs/catalog";
import type { TensorViews } from "../tensors/register";
import type { HeldRun } from "./held-run";

/** What VS Code passes from the menu. */
export interface VariableRow {
  variable?: { variablesReference?: number };
}

export class VariableViews {
  constructor(
    private readonly extensionUri: vscode.Uri,
    private readonly catalog: RunCatalog,
    private readonly tensorViews: TensorViews,
  ) {}

  async view(run: HeldRun, row?: VariableRow): Promise<void> {
    const subject = await subjectOf(run, row);
    const location = await this.fetch(subject);
    const { title } = subject;
    const panel = vscode.window.createWebviewPanel(
      "ulpscope.checkpointPanel",
      title,
      vscode.ViewColumn.Active,
      { retainContextWhenHidden: true },
    );
    const { extensionUri, tensorViews } = this;
    const host = { extensionUri, tensorViews, pickOther: nothingToCompare };
    const source = { title, isLoneTensor: true, locate: async () => location };
    new Session(host, panel, source);
  }

  /** A layer's own tensor brings its whole layer, whose products are checked too. */
  async check(run: HeldRun, row?: VariableRow): Promise<void> {
    const subject = await subjectOf(run, row);
    const { layer, title } = subject;
    if (!layer) return this.tensorViews.checkTensor(await this.fetch(subject), title);
    this.tensorViews.checkLive({
      title: layer.module || layer.model,
      load: (signal) => this.overOwnConnection(subject, (client) => client.tensors(layer, signal)),
    });
  }

  private async fetch(subject: Subject): Promise<Location> {
    const { tensor, title: name } = subject;
    if (!tensor) throw noTensor();
    const download = (client: ProbeClient) => client.download("tensor", { ...tensor, name });
    return { name, bytes: (await this.overOwnConnection(subject, download)).data };
  }

  /** The debug protocol carries only JSON, and these may be hundreds of megabytes. */
  private async overOwnConnection<Result>(
    subject: Subject,
    use: (client: ProbeClient) => Promise<Result>,
  ): Promise<Result> {
    for (const run of this.catalog.runs) {
      const process = run.processes.find(({ id }) => id === subject.process);
      if (!process) continue;
      const client = await run.connect(process);
      return use(client).finally(() => client.close());
    }
    throw new Failure("not-found", "The run is not in the sidebar yet. Try again in a moment.");
  }
}

async function subjectOf(run: HeldRun, row?: VariableRow): Promise<Subject> {
  const variablesReference = row?.variable?.variablesReference ?? 0;
  const subject: Subject | undefined = await run.request("subject", { variablesReference });
  if (!subject?.process) throw noTensor();
  return subject;
}

function noTensor(): Failure {
  return new Failure("no-tensor", "Choose a tensor of a stopped run, in the Variables view.");
}

async function nothingToCompare(): Promise<undefined> {
  void vscode.window.showInformationMessage("To compare weights, use Open Trainer's State.");
  return undefined;
}
