import { useState } from "preact/hooks";
import type { CheckedTensors } from "../../src/protocol/check-page";
import { mostTroubled, type TensorReport } from "../../src/quantize/report";
import { verdict } from "../../src/quantize/verdict";
import { Notice, type Tone, ToneIcon } from "../shared/notice";
import { TensorView } from "./tensor-view";

const ARROW_STEPS: Record<string, number> = { ArrowLeft: -1, ArrowRight: 1 };

/** A tab for each tensor, opened on the most troubled. */
export function Tensors({ tensors, note }: CheckedTensors) {
  const [name, setName] = useState(() => mostTroubled(tensors)?.name);
  const index = tensors.findIndex((tensor) => tensor.name === name);
  const shown = tensors[index];
  if (!shown) {
    return (
      <Notice tone="info" role="status" label="Verdict">
        <p>{note ?? "This layer has no tensors to check. Choose another layer."}</p>
      </Notice>
    );
  }

  const moveWithArrows = ({ key, currentTarget }: KeyboardEvent) => {
    const step = ARROW_STEPS[key];
    if (!step) return;
    const next = (index + step + tensors.length) % tensors.length;
    setName(tensors[next]?.name);
    (currentTarget as Element).querySelectorAll("button")[next]?.focus();
  };
  return (
    <>
      {note && <p class="muted">{note}</p>}
      <div class="tabs" role="tablist" aria-label="Tensors" onKeyDown={moveWithArrows}>
        {tensors.map((tensor) => (
          <button
            key={tensor.name}
            type="button"
            role="tab"
            aria-selected={tensor === shown}
            tabIndex={tensor === shown ? 0 : -1}
            onClick={() => setName(tensor.name)}
          >
            <ToneIcon tone={toneOf(tensor)} />
            {tensor.name}
          </button>
        ))}
      </div>
      <div class="stack" role="tabpanel" aria-label={shown.name}>
        <TensorView key={shown.name} report={shown} tone={toneOf(shown)} note={shown.note} />
      </div>
    </>
  );
}

function toneOf({ outcome }: TensorReport): Tone {
  if (outcome.kind === "checked") return verdict(outcome.check).severity;
  return outcome.code === "no-finite-values" ? "error" : "info";
}
