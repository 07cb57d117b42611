import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import uPlot from "uplot";
import { formatNumber } from "../../src/protocol/format";
import type { Chart } from "../../src/run/dashboard";
import { alignedData, type Backdrop, lineColor, plotOptions } from "./plot";
import "uplot/dist/uPlot.min.css";

interface ChartProps {
  chart: Chart;
  backdrop: Backdrop;
  /** Only the lowest chart numbers the steps. */
  showSteps: boolean;
}

/** Its series and axes are set once: give it a new key when they change. */
export function ChartView({ chart, backdrop, showSteps }: ChartProps) {
  const box = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot>(null);
  const latestBackdrop = useRef(backdrop);
  latestBackdrop.current = backdrop;
  const [hovered, onHover] = useState<number | null>(null);
  const data = useMemo(() => alignedData(chart), [chart]);

  // Once. Later data goes in through `setData`.
  useLayoutEffect(() => {
    const element = box.current as HTMLDivElement;
    const hooks = { backdrop: () => latestBackdrop.current, onHover };
    const size = () => ({ width: element.clientWidth, height: element.clientHeight });
    const made = new uPlot({ ...plotOptions(chart, showSteps, hooks), ...size() }, data, element);
    plot.current = made;

    const resizes = new ResizeObserver(() => made.setSize(size()));
    resizes.observe(element);
    // VS Code sets the theme's variables in the root element's style.
    const themes = new MutationObserver(() => made.redraw());
    themes.observe(document.documentElement, { attributeFilter: ["style"] });
    return () => {
      resizes.disconnect();
      themes.disconnect();
      made.destroy();
    };
  }, []);
  useLayoutEffect(() => plot.current?.setData(data), [data]);

  const step = hovered === null ? undefined : data[0][hovered];
  return (
    <figure data-metric={chart.metric} class={showSteps ? "with-steps" : undefined}>
      <figcaption>
        <span class="title">{chart.title}</span>
        {step !== undefined && <span class="muted">step {step}</span>}
        {chart.lines.map(({ optimizer, latest }, index) => (
          <span key={optimizer} class="value">
            {chart.lines.length > 1 && (
              <span title="optimizer" style={{ color: `var(${lineColor(index)})` }}>
                #{optimizer}{" "}
              </span>
            )}
            {reading(hovered === null ? latest : data[index + 1]?.[hovered])}
          </span>
        ))}
      </figcaption>
      <div ref={box} class="plot" role="img" aria-label={`${chart.title} by step`} />
    </figure>
  );
}

/** Null is a break in the line, and undefined a step on which this line has no point. */
function reading(value: number | null | undefined): string {
  if (value === undefined) return "–";
  return value === null ? "not finite" : formatNumber(value);
}
