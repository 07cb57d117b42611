import * as vscode from "vscode";
import { asFailure } from "../../failure";
import type { Followed } from "../../node/checkpoints/followed";
import { checkCapture } from "../../node/tensors/check-threads";
import type { Location } from "../../node/tensors/location";
import { runJob } from "../../node/tensors/run-job";
import type {
  CheckedTensors,
  CheckState,
  Explained,
  FromCheckPage,
  ToCheckPage,
} from "../../protocol/check-page";
import { RECIPE_NAMES } from "../../quantize/catalog";
import type { LayerRanking } from "../../quantize/layer/rank";
import { Page } from "../page";
import { whenOutdated } from "./outdated";

/** Something to check, which can be checked again. */
export interface Subject {
  title: string;
  /** A shorter name, for the editor's tab. */
  tab: string;
  /** One tensor of a checkpoint. Without it, the location is a live layer's capture. */
  tensor?: string;
  /** The checkpoint on disk that `locate` leads to. */
  file?: Followed;
  /** May wait for the trainer. */
  locate(signal: AbortSignal): Promise<Location>;
  /** Has the trainer measure what converting the layer does to the model. */
  addEffects?(layer: LayerRanking, signal: AbortSignal): Promise<LayerRanking>;
}

/** The Check page. There is one at most, and each new check takes it over. */
export class CheckPanel implements vscode.Disposable {
  private view?: { panel: vscode.WebviewPanel; page: Page<ToCheckPage, FromCheckPage> };
  private subject?: Subject;
  /** Kept, so that heat maps and further recipes are of the same step. */
  private location?: Location;
  private effects?: LayerRanking["effects"];
  private state: CheckState = { phase: "waiting" };
  private explained?: Explained;
  private work = new AbortController();
  private explaining = new AbortController();

  constructor(private readonly extensionUri: vscode.Uri) {}

  show(subject: Subject): void {
    this.view ??= this.createView();
    this.view.panel.title = `Check: ${subject.tab}`;
    this.view.panel.reveal();
    this.subject = subject;
    void this.run("default");
  }

  dispose(): void {
    this.view?.panel.dispose();
  }

  private createView() {
    const panel = vscode.window.createWebviewPanel(
      "ulpscope.check",
      "Check",
      vscode.ViewColumn.Active,
      { retainContextWhenHidden: true },
    );
    const page = new Page<ToCheckPage, FromCheckPage>(panel, this.extensionUri, "check");
    page.onMessage((message) => this.serve(message));
    panel.onDidDispose(() => {
      this.stop();
      this.view = this.location = undefined;
    });
    return { panel, page };
  }

  private serve(message: FromCheckPage): unknown {
    switch (message.type) {
      case "ready":
        return this.setState(this.state);
      case "again":
        return this.run("default");
      case "allRecipes":
        return this.run("all");
      case "explain":
        return this.explain(message.tensor, message.recipe);
      case "copy":
        return vscode.env.clipboard.writeText(message.text);
      case "cancel":
        this.stop();
        return this.setState({ phase: "cancelled" });
    }
  }

  private stop(): void {
    this.work.abort();
    this.explaining.abort();
    this.explained = undefined;
  }

  private async run(which: "default" | "all"): Promise<void> {
    const { subject } = this;
    if (!subject) return;
    this.stop();
    this.work = new AbortController();
    const { signal } = this.work;
    // A check that was cancelled or replaced may still answer, and must not reach the page.
    const report = (state: CheckState) => {
      if (!signal.aborted) this.setState(state);
    };
    const onProgress = (fraction: number) => report({ phase: "checking", fraction });
    const { tensor } = subject;
    report(tensor === undefined ? { phase: "waiting" } : { phase: "checking", fraction: 0 });
    try {
      const location = (which === "all" && this.location) || (await subject.locate(signal));
      if (signal.aborted) return;
      this.location = location;
      whenOutdated(subject.file, signal, (message) => {
        this.stop();
        this.setState({ phase: "outdated", message });
      });
      onProgress(0);
      const input = { location, tensor, recipes: which === "all" ? RECIPE_NAMES : undefined };
      const checked: CheckedTensors =
        tensor === undefined
          ? await checkCapture(input, { signal, onProgress })
          : { tensors: (await runJob("report", input, { signal, onProgress })).reports };
      const done = { phase: "done", hasAllRecipes: which === "all", ...checked } as const;
      const { layer } = checked;
      if (!layer?.maps.length || !subject.addEffects) return report(done);
      if (which === "default" || !this.effects) {
        const pending = { budget: Infinity, byRecipe: {}, isPending: true };
        report({ ...done, layer: { ...layer, effects: pending } });
        this.effects = undefined;
        this.effects = (await subject.addEffects(layer, signal)).effects;
      }
      report({ ...done, layer: { ...layer, effects: this.effects } });
    } catch (error) {
      report({ phase: "failed", message: asFailure(error).message });
    }
  }

  private async explain(tensor: string, recipe: string): Promise<void> {
    const { location } = this;
    if (!location) return;
    this.explaining.abort();
    this.explaining = new AbortController();
    const { signal } = this.explaining;
    const outcome = await runJob("explain", { location, tensor, recipe }, { signal }).then(
      (explanation) => ({ explanation }),
      (error) => ({ message: asFailure(error).message }),
    );
    if (signal.aborted) return;
    this.explained = { tensor, recipe, outcome };
    this.setState(this.state);
  }

  private setState(state: CheckState): void {
    this.state = state;
    const { subject, explained } = this;
    if (subject) this.view?.page.post({ title: subject.title, explained, ...state });
  }
}
