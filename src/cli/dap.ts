import { join } from "node:path";
import type { Command } from "commander";
import { UlpscopeSession } from "../debug/session";

export function addDap(program: Command): void {
  program
    .command("dap")
    .description("run the debug adapter on stdin and stdout, for other editors")
    .action(() => {
      // In the bundle, `__dirname` is dist/.
      new UlpscopeSession(join(__dirname, "probe")).start(process.stdin, process.stdout);
    });
}
