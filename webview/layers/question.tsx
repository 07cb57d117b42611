import { useState } from "preact/hooks";
import { FP8_RECIPES, type Fp8Recipe } from "../../src/protocol/fp8-wire";
import { type Fp8Question, parseBudget } from "../../src/quantize/effect";
import { labelOfPlan } from "../../src/quantize/layer/plans";
import { Button } from "../shared/controls";

interface Props {
  question: Fp8Question;
  ask(question: Fp8Question): void;
}

/** The recipe and the budget of a live check. Nothing runs until Apply, since a check holds training. */
export function QuestionForm({ question, ask }: Props) {
  const [recipe, setRecipe] = useState(question.recipe);
  const [percent, setPercent] = useState(String(Number((100 * question.budget).toPrecision(6))));
  const budget = parseBudget(`${percent}%`);
  const isNew = recipe !== question.recipe || budget !== question.budget;
  const apply = () => budget !== undefined && isNew && ask({ recipe, budget });
  return (
    <div class="question">
      <label>
        Recipe
        <select value={recipe} onChange={(it) => setRecipe(it.currentTarget.value as Fp8Recipe)}>
          {FP8_RECIPES.map((name) => (
            <option key={name} value={name}>
              {labelOfPlan(name)}
            </option>
          ))}
        </select>
      </label>
      <label>
        Budget for the gradients' error, in %
        <input
          size={5}
          inputMode="decimal"
          value={percent}
          aria-invalid={budget === undefined}
          onInput={(it) => setPercent(it.currentTarget.value)}
          onKeyDown={({ key }) => key === "Enter" && apply()}
        />
      </label>
      <Button appearance="secondary" disabled={budget === undefined || !isNew} onClick={apply}>
        Apply
      </Button>
      {budget === undefined && <span role="alert">Give a number above 0.</span>}
    </div>
  );
}
