import * as vscode from "vscode";
import { encodeForPage } from "../../protocol/page";
import type { PageRequest } from "../../run/pages";
import type { TimelineView } from "../../run/timeline/model";
import { showingFailure } from "../commands";
import { Page } from "../page";
import type { Focus, Shown } from "../runs/focus";

export interface RunPageOptions<Content> {
  /** The page's folder under webview/. */
  name: string;
  extensionUri: vscode.Uri;
  focus: Focus;
  /** Fires when the content changes, although the run does not. */
  onDidChange?: vscode.Event<void>;
  /** `view` is what that page last asked to see. */
  contentOf(shown: Shown, view: TimelineView): Content;
  onRequest(request: PageRequest): unknown;
}

/** A page that shows the run in focus, in the sidebar and in any number of editor tabs. */
export class RunPage<Content> implements vscode.WebviewViewProvider {
  private fullSize?: vscode.WebviewPanel;

  constructor(private readonly options: RunPageOptions<Content>) {}

  resolveWebviewView(view: vscode.WebviewView): void {
    this.showIn(view);
  }

  openFullSize(viewType: string, title: string): void {
    if (!this.fullSize) {
      this.fullSize = vscode.window.createWebviewPanel(viewType, title, vscode.ViewColumn.Active);
      this.fullSize.onDidDispose(() => {
        this.fullSize = undefined;
      });
      this.showIn(this.fullSize);
    }
    this.fullSize.reveal();
  }

  private showIn(host: vscode.WebviewView | vscode.WebviewPanel): void {
    const { name, extensionUri, focus, onDidChange, contentOf, onRequest } = this.options;
    const page = new Page<Content | null, PageRequest>(host, extensionUri, name);

    let sent: string | undefined;
    let view: TimelineView = {};
    const send = () => {
      const content = focus.shown ? contentOf(focus.shown, view) : null;
      const encoded = encodeForPage(content);
      if (encoded !== sent) page.post(content);
      sent = encoded;
    };
    // VS Code unloads a hidden page, which says "ready" again when it comes back. That may be heard
    // before the page counts as visible, and one that is hidden only briefly is not unloaded.
    const update = () => host.visible && send();
    const onShown =
      "onDidChangeVisibility" in host ? host.onDidChangeVisibility : host.onDidChangeViewState;
    const subscriptions = vscode.Disposable.from(
      focus.onDidChange(update),
      ...(onDidChange ? [onDidChange(update)] : []),
      onShown(update),
      page.onMessage((request) => {
        if (request.type === "view") view = request.view;
        else if (request.type === "ready") [sent, view] = [undefined, {}];
        else return showingFailure(() => onRequest(request));
        return send();
      }),
    );
    host.onDidDispose(() => subscriptions.dispose());
  }
}
