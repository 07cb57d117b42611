import { createRequire } from "node:module";
import type { Command } from "commander";

export function addLsp(program: Command): void {
  program
    .command("lsp")
    .description("run the language server on stdin and stdout, for other editors")
    // Editors add these two by convention. The protocol library reads the second itself.
    .option("--stdio", "the only transport, and the default")
    .option("--clientProcessId <pid>", "exit when this process does")
    .action(() => {
      createRequire(__filename)("./server.js");
    });
}
