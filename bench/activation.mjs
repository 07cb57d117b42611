// The extension's activation time, as VS Code itself reports it, beside its own extensions'.
import { join } from "node:path";
import { runTypeScript } from "../scripts/typescript.mjs";

runTypeScript(join(import.meta.dirname, "activation.ts"));
