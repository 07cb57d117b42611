import type uPlot from "uplot";
import type { Mark, MarkKind } from "../../src/run/dashboard";

interface MarkStyle {
  /** Each kind has a shape, so that colour is never the only signal. */
  glyph: string;
  label: string;
  /** A CSS variable of the theme. */
  color: string;
}

/** Gravest first: where two glyphs would overlap, only the first is drawn. */
export const MARK_STYLES: Record<MarkKind, MarkStyle> = {
  finding: { glyph: "▼", label: "error or warning", color: "--vscode-charts-red" },
  nonFinite: { glyph: "×", label: "NaN or Inf", color: "--vscode-charts-red" },
  spike: { glyph: "▲", label: "spike", color: "--vscode-charts-purple" },
  restart: { glyph: "◇", label: "restart", color: "--vscode-foreground" },
  skipped: { glyph: "▽", label: "skipped step", color: "--vscode-charts-yellow" },
  // Not green: the save may hold NaN.
  checkpoint: { glyph: "◆", label: "checkpoint", color: "--vscode-descriptionForeground" },
};

export const MARK_KINDS = Object.keys(MARK_STYLES) as MarkKind[];

/** The strip above the plot that holds the glyphs, in CSS pixels. */
export const GLYPH_STRIP = 11;
const GLYPH_WIDTH = 9;
/** With less room than this for each mark of a kind, in CSS pixels, their bands would hide the curve. */
const ROOM_FOR_BAND = 24;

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
  const glyphsAt: number[] = [];
  for (const kind of MARK_KINDS) {
    const { glyph, color } = MARK_STYLES[kind];
    ctx.fillStyle = themeColor(color);
    const ofKind = marks.filter((mark) => mark.kind === kind);
    const hasBands = ofKind.length * ROOM_FOR_BAND * pixel <= bbox.width;
    for (const { first, last } of ofKind) {
      const left = plot.valToPos(first, "x", true);
      const width = plot.valToPos(last, "x", true) - left;
      const middle = left + width / 2;
      const isCrowded = glyphsAt.some((taken) => Math.abs(taken - middle) < GLYPH_WIDTH * pixel);
      // Strong lines side by side would hide the curve.
      ctx.globalAlpha = isCrowded || width > pixel ? 0.1 : kind === "finding" ? 0.9 : 0.25;
      if (hasBands || width > GLYPH_WIDTH * pixel)
        ctx.fillRect(left - pixel / 2, bbox.top, width + pixel, bbox.height);

      if (isCrowded) continue;
      glyphsAt.push(middle);
      ctx.globalAlpha = 1;
      ctx.fillText(glyph, middle, bbox.top);
    }
  }
  ctx.restore();
}
