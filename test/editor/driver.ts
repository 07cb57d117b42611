// Drives the packaged extension in real VS Code: code-server, shown in Chromium.
import { type ChildProcess, execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { pathToFileURL } from "node:url";
import { promisify } from "node:util";
import { type Browser, chromium, type Frame, type Locator, type Page } from "playwright-core";
import { findChromium } from "../../scripts/chromium.mjs";
import { codeServerEnvironment, findCodeServer } from "../../scripts/code-server.mjs";
import { root, scratch } from "../paths";

/** Only catches hangs. */
const PATIENCE_MS = 60_000;

const QUIET_SETTINGS = {
  "workbench.startupEditor": "none",
  "workbench.tips.enabled": false,
  "workbench.secondarySideBar.defaultVisibility": "hidden",
  "workbench.colorTheme": "Dark Modern",
  "chat.disableAIFeatures": true,
  "git.enabled": false,
  "remote.autoForwardPorts": false,
  "security.workspace.trust.startupPrompt": "never",
  "workbench.welcomePage.walkthroughs.openOnInstall": false,
};

/** Each with the class that the workbench has under it. */
const THEMES = {
  dark: ["Dark Modern", "vs-dark"],
  light: ["Light Modern", "vs"],
  contrast: ["Dark High Contrast", "hc-black"],
} as const;

export interface EditorOptions {
  folder: string;
  /** Defaults to a fresh package of the current `dist/`. */
  vsix?: string;
  /** User settings. */
  settings?: Record<string, unknown>;
  /** False opens the folder in Restricted Mode. */
  trusted?: boolean;
  /** Of the window, in pixels. */
  height?: number;
}

export class Editor {
  private constructor(
    readonly page: Page,
    private readonly browser: Browser,
    private readonly server: ChildProcess,
  ) {}

  static async open(options: EditorOptions): Promise<Editor> {
    const { folder, vsix, settings, trusted = true, height = 1000 } = options;
    const profile = scratch();
    // A server takes the settings of a machine, such as `ulpscope.python`, only from the second.
    const { "ulpscope.python": python, ...others } = settings ?? {};
    const scopes = {
      User: { ...QUIET_SETTINGS, ...others },
      Machine: { "ulpscope.python": python },
    };
    for (const [scope, values] of Object.entries(scopes)) {
      mkdirSync(join(profile, "data", scope), { recursive: true });
      writeFileSync(join(profile, "data", scope, "settings.json"), JSON.stringify(values));
    }

    const server = await startServer(profile, vsix ?? (await packageInto(profile)), trusted);
    let browser: Browser | undefined;
    try {
      const address = await addressOf(server);
      browser = await chromium.launch({ executablePath: findChromium() });
      const page = await browser.newPage({ viewport: { width: 1440, height } });
      page.setDefaultTimeout(PATIENCE_MS);
      await page.goto(`${address}?folder=${pathToFileURL(folder).pathname}`);
      await page.locator(".explorer-folders-view").waitFor({ state: "attached" });
      await extensionsRegistered(page);
      return new Editor(page, browser, server);
    } catch (error) {
      await browser?.close();
      await stop(server);
      throw error;
    }
  }

  /** Runs a command by its title in the palette, such as "Ulpscope: Check Layer". */
  async runCommand(title: string): Promise<void> {
    await this.choose(`>${title}`, title);
  }

  /** Opens a file of the workspace by its name. */
  async openFile(name: string): Promise<void> {
    await this.choose(name, name.replace(/.*\//, ""));
  }

  /** The page of the visible webview that contains `selector`. */
  webview(selector: string): Promise<Frame> {
    return eventually(async () => {
      for (const frame of this.page.frames()) {
        if (frame === this.page.mainFrame() || frame.isDetached()) continue;
        if ((await frame.locator(selector).first().isVisible()) && (await isShown(frame))) {
          return frame;
        }
      }
      throw new Error(`No visible webview contains ${selector}`);
    });
  }

  /** The view of the sidebar that has this title. */
  pane(hasText: string): Locator {
    const has = this.page.locator(".pane-header .title", { hasText });
    return this.page.locator(".pane", { has });
  }

  /** Shows Ulpscope's sidebar, and unfolds these views of it. */
  async showSidebar(...titles: string[]): Promise<void> {
    for (const title of ["Overview", ...titles]) {
      await this.runCommand(`Ulpscope: Focus on ${title} View`);
      await this.pane(title).locator(".pane-header[aria-expanded=true]").waitFor();
    }
  }

  /** Types into the input box whose prompt has `prompt` in it, and accepts. */
  async answer(prompt: string, text: string): Promise<void> {
    const widget = this.page.locator(".quick-input-widget", { hasText: prompt });
    await widget.locator(".quick-input-box input").fill(text);
    await this.page.keyboard.press("Enter");
  }

  async reload(): Promise<void> {
    const loaded = this.page.waitForEvent("load");
    await this.runCommand("Developer: Reload Window");
    await loaded;
    await this.page.locator(".statusbar").waitFor();
    await extensionsRegistered(this.page);
  }

  async setTheme(theme: keyof typeof THEMES): Promise<void> {
    const [name, className] = THEMES[theme];
    await this.runCommand("Preferences: Color Theme");
    await this.page.getByPlaceholder("Select Color Theme").fill(name);
    await this.page.locator(".quick-input-widget .label-name", { hasText: name }).first().click();
    await this.page.locator(`.monaco-workbench.${className}`).waitFor();
  }

  /** Writes `test-results/<name>.png`. */
  async screenshot(name: string): Promise<void> {
    const path = join(root, "test-results", `${name}.png`);
    await this.page.screenshot({ path, animations: "disabled" });
  }

  async close(): Promise<void> {
    await this.browser.close();
    await stop(this.server);
  }

  /** Retries, because the palette does not refresh when the extension adds a command. */
  private async choose(query: string, label: string): Promise<void> {
    const widget = this.page.locator(".quick-input-widget");
    // The whole label. Its highlighted part alone would also match a longer command.
    const hasText = new RegExp(`^${label.replace(/[$()*+.?[\\\]^{|}]/g, "\\$&")}$`);
    const row = widget
      .locator(".monaco-list-row")
      .filter({ has: this.page.locator(".label-name", { hasText }) });
    await eventually(async () => {
      // A webview that has the focus swallows keys.
      await this.page.evaluate("document.activeElement?.blur()");
      await this.page.keyboard.press("F1");
      await widget.locator("input[type=text]").fill(query, { timeout: 2000 });
      try {
        await row.first().click({ timeout: 3000 });
      } catch (error) {
        // A palette that stays open keeps the list that it began with.
        await this.page.keyboard.press("Escape");
        throw error;
      }
    });
    // The row lay over the editor's tabs, and a tab's tooltip would replace any other hover.
    await this.page.mouse.move(0, 0);
  }
}

/** Retries `attempt` until it no longer throws. */
export async function eventually<T>(attempt: () => T | Promise<T>): Promise<T> {
  for (const until = Date.now() + PATIENCE_MS; ; await setTimeout(100)) {
    try {
      return await attempt();
    } catch (error) {
      if (Date.now() > until) throw error;
    }
  }
}

/** Before this, the palette lacks Ulpscope's commands, and a checkpoint opens as text. */
async function extensionsRegistered(page: Page): Promise<void> {
  const marks = 'performance.getEntriesByName("code/didLoadExtensions").length';
  await eventually(async () => {
    if (!(await page.evaluate(marks))) throw new Error("VS Code has not loaded its extensions.");
  });
  // VS Code sets up custom editors when it is first idle, and idle callbacks run in order.
  await page.evaluate("new Promise((done) => requestIdleCallback(() => done()))");
}

/** Whether the workbench shows the outermost iframe around `frame`. */
async function isShown(frame: Frame): Promise<boolean> {
  const parent = frame.parentFrame();
  if (!parent) return true;
  return (await (await frame.frameElement()).isVisible()) && isShown(parent);
}

/** In a process of its own: vitest gives up on a worker that blocks for long. */
export async function packageInto(folder: string): Promise<string> {
  const vsix = join(folder, "ulpscope.vsix");
  await promisify(execFile)(process.execPath, [join(root, "scripts/package-extension.mjs"), vsix]);
  return vsix;
}

async function startServer(profile: string, vsix: string, trusted: boolean): Promise<ChildProcess> {
  const codeServer = findCodeServer() as string;
  const config = join(profile, "config.yaml");
  writeFileSync(config, "auth: none\nbind-addr: 127.0.0.1:0\n");
  const common = [
    ...["--config", config],
    ...["--user-data-dir", join(profile, "data")],
    ...["--extensions-dir", join(profile, "extensions")],
  ];
  const env = codeServerEnvironment(codeServer);
  const install = [...common, "--install-extension", vsix];
  const { stdout } = await promisify(execFile)(codeServer, install, { env });
  if (!stdout.includes("successfully installed")) throw new Error(`Not installed:\n${stdout}`);

  const quiet = ["--disable-telemetry", "--disable-update-check"];
  if (trusted) quiet.push("--disable-workspace-trust");
  // Its own process group, so that `stop` ends the extension host with it.
  return spawn(codeServer, [...common, ...quiet], { env, detached: true });
}

function addressOf(server: ChildProcess): Promise<string> {
  return new Promise((resolve, reject) => {
    let log = "";
    const read = (chunk: Buffer) => {
      log += chunk;
      const address = /listening on (http:\/\/127\.0\.0\.1:\d+\/)/.exec(log)?.[1];
      if (address) resolve(address);
    };
    server.stdout?.on("data", read);
    server.stderr?.on("data", read);
    server.on("error", reject);
    server.on("exit", () => reject(new Error(`code-server did not start:\n${log}`)));
  });
}

async function stop(server: ChildProcess): Promise<void> {
  if (!server.pid || server.exitCode !== null || server.signalCode !== null) return;
  const exited = once(server, "exit");
  process.kill(process.platform === "win32" ? server.pid : -server.pid, "SIGKILL");
  await exited;
}
