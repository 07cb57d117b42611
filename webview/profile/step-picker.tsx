import type { Profile } from "../../src/protocol/profile";

interface Props {
  choices: Pick<Profile, "seq" | "step">[];
  seq: number;
  onPick(seq: number): void;
}

export function StepPicker({ choices, seq, onPick }: Props) {
  return (
    <label>
      Step{" "}
      <select value={seq} onChange={({ currentTarget }) => onPick(Number(currentTarget.value))}>
        {choices.map((it) => (
          <option key={it.seq} value={it.seq}>
            {it.step}
          </option>
        ))}
      </select>
    </label>
  );
}
