interface Props {
  steps: number[];
  step: number;
  onPick(step: number): void;
}

export function StepPicker({ steps, step, onPick }: Props) {
  return (
    <label>
      Step{" "}
      <select value={step} onChange={({ currentTarget }) => onPick(Number(currentTarget.value))}>
        {[...new Set(steps)].map((it) => (
          <option key={it} value={it}>
            {it}
          </option>
        ))}
      </select>
    </label>
  );
}
