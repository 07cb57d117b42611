import { render } from "preact";
import { counted } from "../../src/protocol/format";
import type { FindingCard, FindingsPage } from "../../src/run/pages";
import { Breakable } from "../shared/breakable";
import { Button } from "../shared/controls";
import { ToneIcon } from "../shared/notice";
import { type Ask, useRunPage } from "../shared/run-page";
import "../shared/run-page.css";
import "./findings.css";

function Findings() {
  const [page, ask] = useRunPage<FindingsPage>();
  if (page === undefined) return null;
  if (page === null) {
    return (
      <div class="empty">
        <p>When a value goes wrong, its origin and a fix appear here.</p>
        <Button appearance="secondary" onClick={() => ask({ type: "launch" })}>
          Debug Training Script
        </Button>
      </div>
    );
  }

  const { run, cards, caveats, error, incidents } = page;
  const isWhole = caveats.length === 0;
  return (
    <main>
      {error && (
        <p class="entry">
          <ToneIcon tone="error" label="error" />
          <span>
            {run.title} failed with {error}
          </span>
        </p>
      )}
      {cards.length === 0 && (
        <p class="entry">
          <ToneIcon tone={isWhole && !error && incidents === 0 ? "ok" : "info"} />
          <span>
            No findings in {isWhole ? run.title : `what was recorded of ${run.title}`}
            {run.running && " so far"}.
          </span>
        </p>
      )}
      {cards.map((card) => (
        <Card key={`${card.ref.process} ${card.ref.id}`} card={card} ask={ask} />
      ))}
      {incidents > 0 && (
        <p class="entry">
          <ToneIcon tone="warning" label="warning" />
          <button type="button" class="link" onClick={() => ask({ type: "openTimeline" })}>
            {counted(incidents, "incident")} on the timeline
          </button>
        </p>
      )}
      {caveats.map((caveat) => (
        <p key={caveat} class="entry muted">
          <span class="codicon codicon-eye-closed" role="img" aria-label="Not seen" />
          <span>{caveat}</span>
        </p>
      ))}
    </main>
  );
}

function Card({ card, ask }: { card: FindingCard; ask: Ask }) {
  const { ref: finding, severity, title, hasLayer, origin, source } = card;
  const openSource = () => ask({ type: "openSource", finding });
  return (
    <article class="entry">
      <ToneIcon tone={severity} label={severity} />
      <div>
        <h2>
          <button type="button" disabled={!source} title={source} onClick={openSource}>
            <Breakable text={title} />
          </button>
        </h2>
        <p class="muted">{origin}</p>
        <p class="actions">
          {source && (
            <button type="button" class="link" onClick={openSource}>
              {source}
            </button>
          )}
          {hasLayer && (
            <button type="button" class="link" onClick={() => ask({ type: "checkLayer", finding })}>
              Check Layer
            </button>
          )}
        </p>
        <p class="fix">
          <strong>Fix:</strong> {card.fix}
        </p>
        <p>{card.message}</p>
        <p class="muted">{card.notes.join(" ")}</p>
      </div>
    </article>
  );
}

render(<Findings />, document.body);
