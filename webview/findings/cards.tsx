// The pieces that tell of a fault, the same in the overview and on the run page.
import { useEffect, useRef } from "preact/hooks";
import type { Caveats, FailureCard, FindingCard } from "../../src/run/pages";
import { Breakable } from "../shared/breakable";
import { Link } from "../shared/link";
import { describeNoFindings } from "../shared/no-findings";
import { ToneIcon } from "../shared/notice";
import type { Ask } from "../shared/run-page";
import "./findings.css";

interface FindingProps {
  card: FindingCard;
  ask: Ask;
  /** Leaves out what followed from it. */
  isBrief?: boolean;
  /** Scrolls to it, and gives it the focus. */
  isSelected?: boolean;
}

export function Finding({ card, ask, isBrief, isSelected }: FindingProps) {
  const { ref: finding, severity, title, hasLayer, origin, source, notes } = card;
  const element = useRef<HTMLElement>(null);
  useEffect(() => {
    if (isSelected) element.current?.focus();
  }, [isSelected]);
  return (
    <article ref={element} class={isSelected ? "card selected" : "card"} tabIndex={-1}>
      <h2 class="entry">
        <ToneIcon tone={severity} label={severity} />
        <span>
          <Breakable text={title} />
        </span>
      </h2>
      <p>{card.message}</p>
      <p class="actions">
        {source && <Link onClick={() => ask({ type: "openSource", finding })}>{source}</Link>}
        {hasLayer && <Link onClick={() => ask({ type: "checkLayer", finding })}>Check Layer</Link>}
        <span class="muted">{origin}</span>
      </p>
      <p class="fix">
        <strong>Fix:</strong> {card.fix}
      </p>
      {!isBrief && notes.length > 0 && <p class="muted">{notes.join(" ")}</p>}
    </article>
  );
}

export function Failure({ card, ask }: { card: FailureCard; ask: Ask }) {
  const { title, cause, source, advice } = card;
  return (
    <section class="card" aria-label="Failure">
      <h2 class="entry">
        <ToneIcon tone="error" label="error" />
        <span>{cause}</span>
      </h2>
      <p class="actions">
        {source && <Link onClick={() => ask(source.target)}>{source.label}</Link>}
        <span class="muted">{title}</span>
      </p>
      <p class="fix">
        <strong>Next:</strong> {advice}
      </p>
    </section>
  );
}

export function Unwatched({ heading, reasons, watched }: NonNullable<Caveats["unwatched"]>) {
  return (
    <section class="card" aria-label="Not watched">
      <h2 class="entry">
        <ToneIcon tone={watched === "pending" ? "info" : "warning"} />
        <span>{heading}</span>
      </h2>
      {reasons.map((reason) => (
        <p key={reason}>{reason}</p>
      ))}
    </section>
  );
}

interface NoFindingsProps {
  caveats: Caveats;
  isRunning: boolean;
  /** Something else went wrong, so a tick would mislead. */
  hasOthers: boolean;
}

export function NoFindings({ caveats, isRunning, hasOthers }: NoFindingsProps) {
  const text = describeNoFindings(caveats);
  if (!text) return null;
  const isWhole = !caveats.unwatched && caveats.caveats.length === 0 && !hasOthers;
  return (
    <p class="entry">
      <ToneIcon tone={isWhole ? "ok" : "info"} />
      <span>
        {text}
        {isRunning && " so far"}.
      </span>
    </p>
  );
}
