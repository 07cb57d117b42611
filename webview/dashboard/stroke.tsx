/** A piece of a chart's line, whose dashes tell it from the others without its colour. */
export function Stroke({ color, dash }: { color: string; dash: number[] }) {
  return (
    <svg class="stroke" width="16" height="8" aria-hidden="true">
      <path d="M0 4h16" stroke={`var(${color})`} stroke-width="2" stroke-dasharray={dash.join()} />
    </svg>
  );
}
