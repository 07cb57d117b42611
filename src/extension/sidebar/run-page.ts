import * as vscode from "vscode";
import { encodeForPage } from "../../protocol/page";
import type { PageRequest } from "../../run/pages";
import { showingFailure } from "../commands";
import { Page } from "../page";
import type { Focus, Shown } from "../runs/focus";

export interface RunPageOptions<Content> {
  /** The page's folder under webview/. */
  name: string;
  extensionUri: vscode.Uri;
  focus: Focus;
  contentOf(shown: Shown): Content;
  onRequest(request: PageRequest): unknown;
}

/** A page that shows the run in focus, in the sidebar and in any number of editor tabs. */
export class RunPage<Content> implements vscode.WebviewViewProvider {
  constructor(private readonly options: RunPageOptions<Content>) {}

  resolveWebviewView(view: vscode.WebviewView): void {
    this.showIn(view);
  }

  showIn(host: vscode.WebviewView | vscode.WebviewPanel): void {
    const { name, extensionUri, focus, contentOf, onRequest } = this.options;
    const page = new Page<Content | null, PageRequest>(host.webview, extensionUri, name);

    let sent: string | undefined;
    const update = () => {
      // VS Code unloads a hidden page, which says "ready" again when it comes back.
      if (!host.visible) return;
      const content = focus.shown ? contentOf(focus.shown) : null;
      const encoded = encodeForPage(content);
      if (encoded !== sent) page.post(content);
      sent = encoded;
    };
    const subscriptions = vscode.Disposable.from(
      focus.onDidChange(update),
      page.onMessage((request) => {
        if (request.type !== "ready") return showingFailure(() => onRequest(request));
        sent = undefined;
        return update();
      }),
    );
    host.onDidDispose(() => subscriptions.dispose());
  }
}
