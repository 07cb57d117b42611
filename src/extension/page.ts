import { randomUUID } from "node:crypto";
import * as vscode from "vscode";
import { encodeForPage } from "../protocol/page";

/** A webview showing the bundle of `webview/<name>`, with a typed message each way. */
export class Page<ToPage, FromPage> {
  readonly onMessage: vscode.Event<FromPage>;

  constructor(
    private readonly webview: vscode.Webview,
    extensionUri: vscode.Uri,
    name: string,
  ) {
    const bundles = vscode.Uri.joinPath(extensionUri, "dist", "webview");
    const asset = (file: string) => webview.asWebviewUri(vscode.Uri.joinPath(bundles, file));
    const nonce = randomUUID();
    // The toolkit's controls and uPlot set inline styles. Scripts need the nonce.
    const policy = `default-src 'none'; script-src 'nonce-${nonce}'; style-src ${webview.cspSource} 'unsafe-inline'; font-src ${webview.cspSource}`;

    this.onMessage = webview.onDidReceiveMessage;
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

  post(message: ToPage): void {
    void this.webview.postMessage(encodeForPage(message));
  }
}
