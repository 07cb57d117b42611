import type uPlot from "uplot";
import type { Mark, MarkKind } from "../../src/run/dashboard";

interface MarkStyle {
  /** Each kind has a shape, so that colour is never the only signal. */
  glyph: string;
  label: string;
  /** A CSS variable of the theme. */
  color: string;
}

/** In the order they are drawn, so the gravest ends up on top. */
export const MARK_STYLES: Record<MarkKind, MarkStyle> = {
  checkpoint: { glyph: "◆", label: "checkpoint", color: "--vscode-charts-green" },
  skipped: { glyph: "▽", label: "skipped", color: "--vscode-charts-yellow" },
  nonFinite: { glyph: "×", label: "NaN/Inf", color: "--vscode-charts-red" },
  finding: { glyph: "▼", label: "finding", color: "--vscode-charts-red" },
};

export const MARK_KINDS = Object.keys(MARK_STYLES) as MarkKind[];

/** The strip above the plot that holds the glyphs, in CSS pixels. */
export const GLYPH_STRIP = 11;

export function themeColor(variable: string): string {
  return getComputedStyle(document.body).getPropertyValue(variable);
}

/** A faint band over each mark's steps, under its glyph. */
export function drawMarks(plot: uPlot, marks: readonly Mark[]): void {
  const { ctx, bbox } = plot;
  const pixel = devicePixelRatio;
  ctx.save();
  ctx.font = `${10 * pixel}px sans-serif`;
  ctx.textAlign = "center";
  ctx.textBaseline = "bottom";
  for (const kind of MARK_KINDS) {
    const { glyph, color } = MARK_STYLES[kind];
    ctx.fillStyle = themeColor(color);
    for (const { first, last } of marks.filter((mark) => mark.kind === kind)) {
      const left = plot.valToPos(first, "x", true);
      const width = plot.valToPos(last, "x", true) - left;
      ctx.globalAlpha = kind === "finding" ? 0.9 : width > pixel ? 0.1 : 0.25;
      ctx.fillRect(left - pixel / 2, bbox.top, width + pixel, bbox.height);
      ctx.globalAlpha = 1;
      ctx.fillText(glyph, left + width / 2, bbox.top);
    }
  }
  ctx.restore();
}
