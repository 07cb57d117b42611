import * as vscode from "vscode";
import { Failure } from "../../failure";
import { runTitle } from "../../node/run/title";
import type { FromProfilePage, Profile, ToProfilePage } from "../../protocol/profile";
import type { ProcessState } from "../../run/process";
import { leadingProfile } from "../../run/profile";
import { showingFailure } from "../commands";
import { Page } from "../page";
import { hasLiveTensors } from "../runs/check-layer";
import type { Focus, Shown } from "../runs/focus";
import { openSource } from "../runs/navigation";
import { keepInFloat32 } from "./keep";
import { LineShares } from "./line-shares";

const AT_A_STOP =
  "A profile records a step from its start, so it is made when the run goes on. Continue, or step.";

/** The Precision Profile page, which follows the run that is shown. There is one at most. */
export class ProfilePanel implements vscode.Disposable {
  private view?: { panel: vscode.WebviewPanel; page: Page<ToProfilePage, FromProfilePage> };
  private readonly shares = new LineShares();
  private readonly following: vscode.Disposable;
  private picked?: { process: ProcessState; step: number };
  /** The trainer has been asked, and had sent this many events. */
  private asked?: { process: ProcessState; after: number };
  private posted = "";

  constructor(
    private readonly extensionUri: vscode.Uri,
    private readonly focus: Focus,
  ) {
    this.following = focus.onDidChange(() => this.update());
  }

  /** Shows the run's profiles, and asks for a new one if it is still training. */
  async profile(): Promise<void> {
    const shown = this.show();
    if (!hasLiveTensors(shown)) return;
    const after = lastSeq(shown.process);
    await tell(shown, "profile");
    this.asked = { process: shown.process, after };
    this.picked = undefined;
    this.update();
  }

  show(): Shown {
    const { shown } = this.focus;
    if (!shown) {
      throw new Failure(
        "no-run",
        "A precision profile needs a run. Start one with Ulpscope: Debug Training Script, or open a run's folder.",
      );
    }
    this.view ??= this.createView();
    this.view.panel.reveal();
    return shown;
  }

  dispose(): void {
    vscode.Disposable.from(this.following, this.shares).dispose();
    this.view?.panel.dispose();
  }

  private get current(): Profile | undefined {
    const process = this.focus.shown?.process;
    const step = this.picked?.process === process ? this.picked?.step : undefined;
    const profiles = process?.profiles ?? [];
    return profiles.findLast((it) => it.step === step) ?? leadingProfile(profiles);
  }

  private createView() {
    const panel = vscode.window.createWebviewPanel(
      "ulpscope.profile",
      "Precision Profile",
      vscode.ViewColumn.Beside,
      { retainContextWhenHidden: true },
    );
    const page = new Page<ToProfilePage, FromProfilePage>(panel, this.extensionUri, "profile");
    page.onMessage((message) => showingFailure(() => this.serve(message)));
    panel.onDidDispose(() => {
      this.view = undefined;
      this.shares.show(undefined);
    });
    return { panel, page };
  }

  private async serve(message: FromProfilePage): Promise<void> {
    const { shown } = this.focus;
    if (!shown) return;
    switch (message.type) {
      case "ready":
        this.posted = "";
        break;
      case "profile":
        return this.profile();
      case "cancel":
        await tell(shown, "cancelProfile");
        this.asked = undefined;
        break;
      case "show":
        this.picked = { process: shown.process, step: message.step };
        break;
      case "open":
      case "keep":
        // The source opens in the first group, so that it stays beside the profile.
        await vscode.commands.executeCommand("workbench.action.focusFirstEditorGroup");
        await openSource(message);
        if (message.type === "keep" && this.current) await keepInFloat32(this.current, message);
        return;
    }
    this.update();
  }

  private update(): void {
    const { shown } = this.focus;
    if (!this.view || !shown) return;
    const profile = this.current;
    const isLive = hasLiveTensors(shown);
    const page = {
      title: runTitle(shown.run),
      steps: shown.process.profiles.map(({ step }) => step),
      isLive,
      pending: this.pending(shown.process, isLive),
    };
    const stamp = JSON.stringify([page, shown.process.id, profile?.seq]);
    if (stamp === this.posted) return;
    this.posted = stamp;
    this.view.page.post({ ...page, profile });
    this.shares.show(profile);
  }

  private pending(process: ProcessState, isLive: boolean): ToProfilePage["pending"] {
    const { profiling, stop } = process;
    if (isLive && this.asked?.process === process && lastSeq(process) <= this.asked.after) {
      return { state: "waiting", message: stop && AT_A_STOP };
    }
    return isLive || profiling?.message ? profiling : undefined;
  }
}

/** Of the trainer's latest word on a profile that was asked for. */
function lastSeq({ profiles, profiling }: ProcessState): number {
  return Math.max(profiling?.seq ?? -1, profiles.findLast(({ asked }) => asked)?.seq ?? -1);
}

async function tell({ run, process }: Shown, method: "profile" | "cancelProfile"): Promise<void> {
  const client = await run.connect(process);
  try {
    await client.request(method, {});
  } finally {
    client.close();
  }
}
