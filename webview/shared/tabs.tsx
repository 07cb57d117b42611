import type { ComponentChildren } from "preact";
import "./tabs.css";

const ARROW_STEPS: Record<string, number> = { ArrowLeft: -1, ArrowRight: 1 };

interface TabListProps {
  label: string;
  /** What each tab shows. */
  tabs: ComponentChildren[];
  selected: number;
  select(index: number): void;
}

/** A row of tabs, which the arrow keys go through. */
export function TabList({ label, tabs, selected, select }: TabListProps) {
  const moveWithArrows = ({ key, currentTarget }: KeyboardEvent) => {
    const step = ARROW_STEPS[key];
    if (!step) return;
    const buttons = [...(currentTarget as Element).querySelectorAll("button")];
    // From the focus, since `selected` may still be waiting for the extension's answer.
    const from = buttons.indexOf(document.activeElement as HTMLButtonElement);
    const next = (from + step + tabs.length) % tabs.length;
    select(next);
    buttons[next]?.focus();
  };
  return (
    <div class="tabs" role="tablist" aria-label={label} onKeyDown={moveWithArrows}>
      {tabs.map((tab, index) => (
        <button
          key={index}
          type="button"
          role="tab"
          aria-selected={index === selected}
          tabIndex={index === selected ? 0 : -1}
          onClick={() => select(index)}
        >
          {tab}
        </button>
      ))}
    </div>
  );
}
