// A report that is one file, and loads nothing.
import { encodeForPage } from "../../protocol/page";
import type { ReportPage } from "./model";

export interface ReportAssets {
  script: string;
  style: string;
}

export function reportHtml(page: ReportPage, { script, style }: ReportAssets): string {
  // In a script element, only "<" can end the text or begin a comment.
  const data = encodeForPage(page).replaceAll("<", "\\u003c");
  const title = page.title.replace(/[&<]/g, (c) => `&#${c.charCodeAt(0)};`);
  return `<!doctype html>
<html lang="en">
  <head>
    <meta charset="utf-8">
    <meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'">
    <meta name="viewport" content="width=device-width, initial-scale=1">
    <title>${title}: Ulpscope report</title>
    <style>${withoutSourceMap(style)}</style>
  </head>
  <body>
    <noscript>This report is drawn by the script inside it. Allow it, or run <code>ulpscope report</code>.</noscript>
    <script type="application/json" id="report">${data}</script>
    <script>${withoutSourceMap(script)}</script>
  </body>
</html>
`;
}

function withoutSourceMap(bundle: string): string {
  return bundle.replace(/^\/[/*]# sourceMappingURL=.*$/m, "");
}
