// The run page: one editor tab with a run's curves, findings, timeline and profile.
import * as vscode from "vscode";
import { caveatsOfRun, storyOfRun } from "../../node/run/source";
import { dashboardOf } from "../../run/dashboard";
import { failureCard, findingCard } from "../../run/finding-card";
import { openFailures } from "../../run/incidents/incident";
import type { FindingRef, Findings, PageRequest, RunPage, Tab, TabContents } from "../../run/pages";
import { gravestFirst } from "../../run/run";
import { tallyIncidents } from "../../run/tally";
import type { TimelineView } from "../../run/timeline/model";
import { timelineOf } from "../../run/timeline/timeline";
import type { DebugSessions } from "../debugging/sessions";
import { ProfileTab } from "../profile/tab";
import type { Focus, Shown } from "../runs/focus";
import { follow } from "./follow";
import { headingOf } from "./heading";

/** A job in a crash loop has hundreds, and the timeline lists them all. */
const MOST_FAILURES = 3;

interface Subject extends Shown {
  focus: Focus;
  view: TimelineView;
  profiles: ProfileTab;
  selected?: FindingRef;
}

const CONTENTS: { [Name in Tab]: (subject: Subject) => TabContents[Name] } = {
  curves: ({ run, process }) => dashboardOf(process, run.processes),
  findings: findingsOf,
  timeline: ({ run, view }) => timelineOf(storyOfRun(run), run.processes, view),
  profile: ({ run, process, profiles }) => profiles.content({ run, process }),
};

export class RunPanel implements vscode.Disposable {
  private readonly turned = new vscode.EventEmitter<void>();
  readonly profiles: ProfileTab;
  private panel?: vscode.WebviewPanel;
  private tab: Tab = "curves";
  private selected?: FindingRef;

  constructor(
    private readonly extensionUri: vscode.Uri,
    private readonly focus: Focus,
    sessions: DebugSessions,
    private readonly onRequest: (request: PageRequest) => unknown,
  ) {
    this.profiles = new ProfileTab(focus, sessions, () => this.turned.fire());
  }

  /** Brings the page forward, on `tab` or else on the tab that it last showed. */
  open(tab = this.tab, selected?: FindingRef): void {
    this.selected = selected;
    this.tab = tab;
    if (tab !== "profile") this.profiles.hide();
    // A profile is read together with the source.
    const isBeside = tab === "profile" && vscode.window.activeTextEditor !== undefined;
    this.panel ??= this.create(isBeside ? vscode.ViewColumn.Beside : vscode.ViewColumn.Active);
    this.turned.fire();
    if (!this.panel.active) this.panel.reveal();
  }

  dispose(): void {
    this.panel?.dispose();
    this.profiles.dispose();
    this.turned.dispose();
  }

  private create(column: vscode.ViewColumn): vscode.WebviewPanel {
    const { extensionUri, focus, onRequest } = this;
    const panel = vscode.window.createWebviewPanel("ulpscope.run", "Training Run", column);
    panel.onDidDispose(() => {
      this.panel = undefined;
      this.profiles.hide();
    });
    const changes = [focus.onDidChange, this.turned.event];
    const content = (view: TimelineView) => this.content(view);
    follow(panel, { name: "run", extensionUri, changes, content, onRequest });
    return panel;
  }

  private content(view: TimelineView): RunPage {
    const { focus, tab, selected, profiles } = this;
    const { shown } = focus;
    if (!shown) return null;
    return {
      run: headingOf(shown),
      tab,
      content: CONTENTS[tab]({ ...shown, focus, view, selected, profiles }),
    };
  }
}

function findingsOf({ run, focus, selected }: Subject): Findings {
  const { incidents } = storyOfRun(run);
  return {
    failures: openFailures(incidents).slice(-MOST_FAILURES).map(failureCard),
    incidents: tallyIncidents(incidents),
    selected,
    // A note never pushes an error out of sight.
    cards: gravestFirst(run.processes).map((it) => findingCard(it, focus.canCheckLayerOf(it))),
    ...caveatsOfRun(run),
  };
}
