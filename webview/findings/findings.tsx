import type { Findings } from "../../src/run/pages";
import { Link } from "../shared/link";
import { ToneIcon } from "../shared/notice";
import type { TabProps } from "../shared/run-page";
import { Failure, Finding, NoFindings, Unwatched } from "./cards";

/** The run page's Findings tab. */
export function FindingsTab({ run, content, ask }: TabProps<Findings>) {
  const { cards, unwatched, caveats, failures, incidents, selected } = content;
  return (
    <div class="findings">
      <p class="muted">
        A finding is a problem in the numbers, such as an overflow or a lost update. Crashes, hangs
        and restarts are on the timeline.
      </p>
      {failures.map((card) => (
        <Failure key={card.title} card={card} ask={ask} />
      ))}
      {unwatched && <Unwatched {...unwatched} />}
      {cards.length + failures.length === 0 && (
        <NoFindings caveats={content} isRunning={run.running} hasOthers={incidents !== ""} />
      )}
      {cards.map((card) => (
        <Finding
          key={`${card.ref.process} ${card.ref.id}`}
          card={card}
          ask={ask}
          isSelected={card.ref.process === selected?.process && card.ref.id === selected.id}
        />
      ))}
      {incidents && (
        <p class="entry">
          <ToneIcon tone="warning" label="warning" />
          <Link onClick={() => ask({ type: "openTab", tab: "timeline" })}>
            {incidents} on the timeline
          </Link>
        </p>
      )}
      {caveats.map((caveat) => (
        <p key={caveat} class="entry muted">
          <span class="codicon codicon-eye-closed" role="img" aria-label="Not seen" />
          <span>{caveat}</span>
        </p>
      ))}
    </div>
  );
}
