import { toJson } from "../protocol/json";

export const ExitCode = { ok: 0, findings: 1, failed: 2 } as const;

export function printJson(value: unknown): void {
  process.stdout.write(`${toJson(value, 2)}\n`);
}

/** Escapes control characters, so that a name read from a file cannot drive the terminal. */
export function printable(text: string): string {
  return text.replace(/\p{Cc}/gu, (c) => `\\x${c.charCodeAt(0).toString(16).padStart(2, "0")}`);
}

export interface Column<Row> {
  title: string;
  cell: (row: Row) => string;
  align?: "right";
}

export function printTable<Row>(columns: Column<Row>[], rows: readonly Row[]): void {
  const padded = columns.map(({ title, cell, align }) => {
    const cells = [title, ...rows.map((row) => printable(cell(row)))];
    const width = cells.reduce((widest, text) => Math.max(widest, text.length), 0);
    return cells.map((text) => (align === "right" ? text.padStart(width) : text.padEnd(width)));
  });
  const lines = Array.from({ length: rows.length + 1 }, (_, line) =>
    padded
      .map((cells) => cells[line])
      .join("  ")
      .trimEnd(),
  );
  process.stdout.write(`${lines.join("\n")}\n`);
}
