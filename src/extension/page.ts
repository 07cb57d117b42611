import { randomUUID } from "node:crypto";
import * as vscode from "vscode";
import { encodeForPage, FOCUSED } from "../protocol/page";

/** A webview showing the bundle of `webview/<name>`, with a typed message each way. */
export class Page<ToPage, FromPage> {
  private readonly webview: vscode.Webview;

  constructor(
    host: vscode.WebviewPanel | vscode.WebviewView,
    extensionUri: vscode.Uri,
    name: string,
  ) {
    const { webview } = host;
    const bundles = vscode.Uri.joinPath(extensionUri, "dist", "webview");
    const asset = (file: string) => webview.asWebviewUri(vscode.Uri.joinPath(bundles, file));
    const nonce = randomUUID();
    // The toolkit's controls and uPlot set inline styles. Scripts need the nonce.
    const policy = `default-src 'none'; script-src 'nonce-${nonce}'; style-src ${webview.cspSource} 'unsafe-inline'; font-src ${webview.cspSource}`;

    this.webview = webview;
    if ("viewColumn" in host) refuseFocusWhileHidden(host);
    webview.options = { enableScripts: true, localResourceRoots: [bundles] };
    webview.html = `<!doctype html>
<html lang="en">
  <head>
    <meta charset="utf-8">
    <meta http-equiv="Content-Security-Policy" content="${policy}">
    <meta name="viewport" content="width=device-width, initial-scale=1">
    <link rel="stylesheet" href="${asset(`${name}.css`)}">
  </head>
  <body><script nonce="${nonce}" src="${asset(`${name}.js`)}"></script></body>
</html>`;
  }

  onMessage(listener: (message: FromPage) => unknown): vscode.Disposable {
    return this.webview.onDidReceiveMessage((message) => message !== FOCUSED && listener(message));
  }

  post(message: ToPage): void {
    void this.webview.postMessage(encodeForPage(message));
  }
}

/**
 * When the palette closes, VS Code focuses the page in front, 50 ms late. If the command has opened
 * another tab by then, the keys would go to a page that nobody sees.
 */
function refuseFocusWhileHidden(panel: vscode.WebviewPanel): void {
  panel.webview.onDidReceiveMessage((message) => {
    if (message !== FOCUSED || panel.visible) return;
    void vscode.commands.executeCommand("workbench.action.focusActiveEditorGroup");
  });
}
