import * as vscode from "vscode";
import { encodeForPage } from "../../protocol/page";
import type { PageRequest } from "../../run/pages";
import type { TimelineView } from "../../run/timeline/model";
import { showingFailure } from "../commands";
import { Page } from "../page";

export interface Following<Content> {
  /** The page's folder under webview/. */
  name: string;
  extensionUri: vscode.Uri;
  /** Each fires when the content may have changed. */
  changes: vscode.Event<void>[];
  /** `view` is the part of the timeline that the page last asked to see. */
  content(view: TimelineView): Content;
  onRequest(request: PageRequest): unknown;
}

/** Shows a page in `host`, and keeps its content up to date for as long as it is visible. */
export function follow<Content>(
  host: vscode.WebviewView | vscode.WebviewPanel,
  { name, extensionUri, changes, content, onRequest }: Following<Content>,
): void {
  const page = new Page<Content, PageRequest>(host, extensionUri, name);

  let sent: string | undefined;
  let view: TimelineView = {};
  const send = () => {
    const latest = content(view);
    const encoded = encodeForPage(latest);
    if (encoded !== sent) page.post(latest);
    sent = encoded;
  };
  // VS Code unloads a hidden page, which says "ready" again when it comes back. That may be heard
  // before the page counts as visible, and one that is hidden only briefly is not unloaded.
  const update = () => host.visible && send();
  const onShown =
    "onDidChangeVisibility" in host ? host.onDidChangeVisibility : host.onDidChangeViewState;
  const subscriptions = vscode.Disposable.from(
    ...changes.map((onDidChange) => onDidChange(update)),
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
