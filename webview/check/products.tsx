import { counted } from "../../src/protocol/format";
import {
  adviseOn,
  RANKING_KEY,
  remarksOnPlans,
  TOLERABLE_DB,
  USUAL_DB,
} from "../../src/quantize/layer/advice";
import { PRODUCT_LABELS, PRODUCTS, planRecordedAs } from "../../src/quantize/layer/plans";
import type { LayerRanking, MapRanking, PlanResult } from "../../src/quantize/layer/rank";
import { formatError, formatSqnr } from "../../src/quantize/verdict";
import { Notice, ToneIcon } from "../shared/notice";
import { Configuration } from "./configuration";
import { ExpertErrors, Routing } from "./experts";
import { host } from "./host";
import { Remarks } from "./remarks";

export function Products({ layer }: { layer: LayerRanking }) {
  const { severity, sentence, configuration, recipe } = adviseOn(layer);
  return (
    <>
      <Notice tone={severity} role="status" label="Verdict">
        <p class="verdict">{sentence}</p>
      </Notice>
      {layer.maps.map((map, index) => (
        <MapView
          key={index}
          map={map}
          advised={recipe}
          running={planRecordedAs(layer.recipe)?.name}
          showsKey={index === 0}
        />
      ))}
      {layer.routing.length > 0 && <Routing routing={layer.routing} />}
      {configuration && (
        <Configuration code={configuration} copy={(text) => host.post({ type: "copy", text })} />
      )}
    </>
  );
}

function MapView({
  map,
  advised,
  running,
  showsKey,
}: {
  map: MapRanking;
  advised?: string;
  running?: string;
  showsKey: boolean;
}) {
  const { name, tokens, inputs, outputs, results, notes } = map;
  return (
    <>
      <section class="ranking">
        <h2>
          {name === "weight"
            ? "Error in this layer's three matrix multiplications"
            : `Error in the three matrix multiplications of ${name}`}{" "}
          <span class="muted">
            {counted(tokens, "token")}, {inputs} inputs, {outputs} outputs; least error first
          </span>
        </h2>
        {results.length > 0 && (
          <table aria-label="Recipe ranking">
            <thead>
              <tr>
                <th scope="col">Recipe</th>
                {PRODUCTS.map((product) => (
                  <th
                    key={product}
                    scope="col"
                    data-tip="Root-mean-square error, as a share of the exact result's size. Beside it is the same as a signal-to-noise ratio."
                  >
                    {PRODUCT_LABELS[product].replace(/^./, (first) => first.toUpperCase())}
                  </th>
                ))}
              </tr>
            </thead>
            <tbody>
              {results.map((result) => (
                <tr key={result.recipe} class={result.recipe === advised ? "selected" : undefined}>
                  <th scope="row">
                    <ToneIcon {...iconOf(result)} /> {result.label}
                    {result.recipe === running && <span class="tag">in use</span>}
                    {result.recipe === advised && <span class="tag">advised</span>}
                  </th>
                  {PRODUCTS.map((product) => (
                    <ErrorCell key={product} sqnrDb={result.products[product]} />
                  ))}
                </tr>
              ))}
            </tbody>
          </table>
        )}
        {showsKey && results.length > 0 && <p class="muted">{RANKING_KEY}</p>}
      </section>
      {notes.map((note) => (
        <p key={note} class="muted">
          {note}
        </p>
      ))}
      <Remarks remarks={remarksOnPlans(map)} />
      {map.tokensPerExpert && <ExpertErrors tokens={map.tokensPerExpert} results={results} />}
    </>
  );
}

function iconOf({ sqnrDb, obstacles }: PlanResult) {
  if (obstacles.some(({ blocks }) => blocks))
    return { tone: "error", label: "cannot run" } as const;
  if (sqnrDb < TOLERABLE_DB) return { tone: "warning", label: "large error" } as const;
  if (sqnrDb < USUAL_DB) return { tone: "warning", label: "more error than usual" } as const;
  if (obstacles.length > 0) return { tone: "warning", label: "needs padding" } as const;
  return { tone: "ok", label: "fits" } as const;
}

function ErrorCell({ sqnrDb }: { sqnrDb?: number }) {
  if (sqnrDb === undefined) return <td class="muted">not measured</td>;
  return (
    <td class={sqnrDb < TOLERABLE_DB ? "flagged tone-warning" : undefined}>
      <span>{formatError({ sqnrDb })}</span>
      <small class="sqnr muted wide-only">{formatSqnr({ sqnrDb })}</small>
    </td>
  );
}
