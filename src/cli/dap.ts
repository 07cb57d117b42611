import type { Command } from "commander";
export function addDap(_program: Command): void {}
