import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import type { CheckedTensors } from "../../src/protocol/check-page";
import { adviseOn } from "../../src/quantize/layer/advice";
import { mostTroubled, type TensorReport } from "../../src/quantize/report";
import { verdict } from "../../src/quantize/verdict";
import { Notice, type Tone, ToneIcon } from "../shared/notice";
import { TabList } from "../shared/tabs";
import { Products } from "./products";
import { type Extras, TensorView } from "./tensor-view";

interface Tab {
  name: string;
  tone: Tone;
  content: ComponentChildren;
}

/** A tab for the layer's matrix multiplications and one for each tensor. */
export function Tensors({
  tensors,
  note,
  layer,
  explained,
  hasAllRecipes,
}: CheckedTensors & Extras) {
  const extras = { explained, hasAllRecipes };
  const first: Tab[] = layer?.maps.length
    ? [
        {
          name: "Matrix multiplications",
          tone: adviseOn(layer).severity,
          content: <Products layer={layer} />,
        },
      ]
    : [];
  const tabs = first.concat(
    tensors.map((tensor) => ({
      name: tensor.name,
      tone: toneOf(tensor),
      content: (
        <TensorView
          key={tensor.name}
          report={tensor}
          tone={toneOf(tensor)}
          note={tensor.note}
          {...extras}
        />
      ),
    })),
  );
  // A tensor that is already broken matters more than any recipe.
  const [index, setIndex] = useState(() => {
    const troubled = mostTroubled(tensors);
    const opensOnProducts = first.length > 0 && !hasAllRecipes && !tensors.some(isBroken);
    return !troubled || opensOnProducts ? 0 : first.length + tensors.indexOf(troubled);
  });
  const shown = tabs[index];
  if (!shown) {
    return (
      <Notice tone="info" role="status" label="Verdict">
        <p>{note ?? "This layer has no tensors to check. Choose another layer."}</p>
      </Notice>
    );
  }

  return (
    <>
      {note && <p class="muted">{note}</p>}
      <TabList
        label="Tensors"
        tabs={tabs.map(({ name, tone }) => [<ToneIcon key="icon" tone={tone} />, name])}
        selected={index}
        select={setIndex}
      />
      <div class="stack" role="tabpanel" aria-label={shown.name}>
        {shown.content}
      </div>
    </>
  );
}

function isBroken({ outcome }: TensorReport): boolean {
  if (outcome.kind === "refused") return outcome.code === "no-finite-values";
  return outcome.check.statistics.nan + outcome.check.statistics.inf > 0;
}

function toneOf({ outcome }: TensorReport): Tone {
  if (outcome.kind === "checked") return verdict(outcome.check).severity;
  return outcome.code === "no-finite-values" ? "error" : "info";
}
