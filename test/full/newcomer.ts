// A window of its own for each test, at the size of a laptop's screen.
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, onTestFinished } from "vitest";
import { endpointFiles, readEndpoint } from "../../src/node/run/endpoints";
import { Editor, packageInto } from "../editor/driver";
import { scratch, venvPython } from "../paths";
import { folderWith } from "../run/sample";

let vsix: string;
beforeAll(async () => {
  vsix = await packageInto(scratch());
});

/** Opens a workspace that has these files, with the first in an editor. */
export async function openWith(files: Record<string, string>, python = venvPython) {
  const folder = folderWith(files);
  const editor = await Editor.open({
    folder,
    vsix,
    height: 900,
    settings: { "ulpscope.python": python },
  });
  const { page } = editor;
  const runs = () => {
    const nest = join(folder, ".ulpscope", "runs");
    return readdirSync(folder).includes(".ulpscope")
      ? readdirSync(nest)
          .sort()
          .map((it) => join(nest, it))
      : [];
  };
  onTestFinished(async ({ task }) => {
    if (task.result?.state === "fail")
      await editor.screenshot(`failed-${task.name.replace(/\W+/g, "-")}`);
    await editor.close();
    // A launched trainer outlives its editor by design.
    for (const run of runs()) {
      for (const file of await endpointFiles(run)) {
        await readEndpoint(file)
          .then(({ pid }) => process.kill(pid, "SIGKILL"))
          .catch(() => {});
      }
    }
  });
  const [first = ""] = Object.keys(files);
  await editor.openFile(first);
  await page.locator(`.monaco-editor[data-uri$="/${first}"] .view-line`).first().waitFor();

  return {
    editor,
    page,
    folder,
    /** The folders of the runs so far, oldest first. */
    runs,
    launch: () => editor.runCommand("Ulpscope: Debug Training Script"),
    status: (hasText: string | RegExp) => page.locator(".statusbar-item", { hasText }),
    toast: (hasText: string) => page.locator(".notification-toast", { hasText }),
    toolbar: (name: string | RegExp) =>
      page.locator(".debug-toolbar").getByRole("button", { name }).first(),
    pick: (hasText: string) =>
      page.locator(".quick-input-widget .monaco-list-row", { hasText }).first().click(),
    pane: (title: string) => editor.pane(title),
  };
}
