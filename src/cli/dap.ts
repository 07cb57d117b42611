import { join } from "node:path";
import type { Command } from "commander";

export function addDap(program: Command): void {
  program
    .command("dap")
    .description("run the debug adapter on stdin and stdout, for other editors")
    .action(async () => {
      // On need, since the network modules behind it would slow the start of every command.
      const { UlpscopeSession } = await import("../debug/session");
      // In the bundle, `__dirname` is dist/.
      new UlpscopeSession(join(__dirname, "probe")).start(process.stdin, process.stdout);
    });
}
