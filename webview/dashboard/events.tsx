import { counted } from "../../src/protocol/format";
import type { Dashboard, ListedEvent, Mark, MarkKind } from "../../src/run/dashboard";
import type { Target } from "../../src/run/timeline/model";
import { Breakable } from "../shared/breakable";
import type { Ask } from "../shared/run-page";
import { MARK_KINDS, MARK_STYLES } from "./marks";
import { UNDONE } from "./plot";
import { Stroke } from "./stroke";

export function Legend({ marks, hasUndone }: { marks: readonly Mark[]; hasUndone: boolean }) {
  const used = MARK_KINDS.filter((kind) => marks.some((mark) => mark.kind === kind));
  return (
    <p class="legend muted">
      {used.map((kind) => (
        <span key={kind}>
          <Glyph kind={kind} /> {MARK_STYLES[kind].label}
        </span>
      ))}
      {hasUndone && (
        <span data-tip="Steps of an earlier attempt, which were made again after a restart">
          <Stroke {...UNDONE} /> redone after a restart
        </span>
      )}
      <span class="unit">step</span>
    </p>
  );
}

export function EventList({ dashboard, ask }: { dashboard: Dashboard; ask: Ask }) {
  const { events, unlisted } = dashboard;
  return (
    <section class="events" aria-label="Events">
      <h2>Events by step</h2>
      {events.length === 0 && (
        <p class="muted">No skipped step, spike, error, warning or checkpoint.</p>
      )}
      <ol>
        {events.map((event, index) => (
          <EventRow key={events.length - index} event={event} ask={ask} />
        ))}
      </ol>
      {unlisted > 0 && <p class="muted">And {counted(unlisted, "earlier event")}.</p>}
    </section>
  );
}

function EventRow({ event, ask }: { event: ListedEvent; ask: Ask }) {
  const { kind, first, last, text, path, finding } = event;
  const target: Target | undefined =
    path === undefined
      ? finding && { type: "openFinding", finding }
      : { type: "openCheckpoint", path };
  return (
    <li>
      <span class="steps muted">{first === last ? first : `${first}–${last}`}</span>
      <Glyph kind={kind} />
      {target === undefined ? (
        <span>
          <Breakable text={text} />
        </span>
      ) : (
        <button type="button" class="link" onClick={() => ask(target)}>
          <Breakable text={text} />
        </button>
      )}
    </li>
  );
}

function Glyph({ kind }: { kind: MarkKind }) {
  const { glyph, color } = MARK_STYLES[kind];
  return (
    <span class="glyph" aria-hidden="true" style={{ color: `var(${color})` }}>
      {glyph}
    </span>
  );
}
