import { counted } from "../../src/protocol/format";
import type { ShareMap } from "../../src/run/gradient-shares";
import { HeatMap } from "./heat-map";

const LEGEND_SHARES = [0.01, 0.1, 0.3, 1];

export function SharesView({ map, title }: { map: ShareMap; title: string }) {
  return (
    <HeatMap
      name="shares"
      title={title}
      meaning="each layer's part of the squared norm"
      columns={map.columns}
      summaryTitle="most"
      rows={map.rows.map(({ layer, cells }) => ({
        layer,
        cells: cells.map((share) => ({ text: percent(share), style: shade(share) })),
        summary: percent(Math.max(...cells)),
      }))}
    >
      {LEGEND_SHARES.map((share) => (
        <span key={share}>
          <span class="swatch" style={shade(share)} /> {percent(share)}
        </span>
      ))}
      {map.smaller > 0 && (
        <span class="unit">{counted(map.smaller, "layer")} with less not shown</span>
      )}
    </HeatMap>
  );
}

function percent(share: number): string {
  return `${(100 * share).toFixed(share < 0.01 ? 1 : 0)}%`;
}

/** By the share of the norm itself, so that a deep model's small shares still differ. */
function shade(share: number) {
  const strength = 4 + 96 * Math.sqrt(share);
  return { background: `color-mix(in srgb, var(--vscode-charts-blue) ${strength}%, transparent)` };
}
