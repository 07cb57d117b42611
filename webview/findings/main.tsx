import { render } from "preact";
import { counted } from "../../src/protocol/format";
import type { Caveats, FailureCard, FindingCard, FindingsPage } from "../../src/run/pages";
import { Breakable } from "../shared/breakable";
import { Button } from "../shared/controls";
import { describeNoFindings } from "../shared/no-findings";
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

  const { run, verdict, cards, unwatched, caveats, failures, incidents } = page;
  const isWhole = !unwatched && caveats.length === 0 && incidents === 0;
  const noFindings = cards.length + failures.length === 0 && describeNoFindings(page, run.title);
  return (
    <main>
      {verdict && <Verdict {...verdict} ask={ask} />}
      {failures.map((failure) => (
        <Failure key={failure.title} failure={failure} ask={ask} />
      ))}
      {unwatched && <Unwatched {...unwatched} />}
      {noFindings && (
        <p class="entry">
          <ToneIcon tone={isWhole ? "ok" : "info"} />
          <span>
            {noFindings}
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

function Verdict({
  id,
  message,
  offers,
  ask,
}: {
  id: string;
  message: string;
  offers: string[];
  ask: Ask;
}) {
  return (
    <section class="entry" aria-label="What If">
      <span class="codicon codicon-lightbulb" aria-hidden="true" />
      <div>
        <p>{message}</p>
        <p class="actions">
          {offers.map((offer, index) => (
            <button
              key={offer}
              type="button"
              class="link"
              onClick={() => ask({ type: "takeOffer", verdict: id, offer: index })}
            >
              {offer}
            </button>
          ))}
        </p>
      </div>
    </section>
  );
}

function Failure({ failure: { title, cause, source }, ask }: { failure: FailureCard; ask: Ask }) {
  return (
    <section class="entry" aria-label="Failure">
      <ToneIcon tone="error" label="error" />
      <div>
        <h2>{cause}</h2>
        <p class="muted">{title}</p>
        {source && (
          <button type="button" class="link" onClick={() => ask(source.target)}>
            {source.label}
          </button>
        )}
      </div>
    </section>
  );
}

function Unwatched({ heading, reasons, watched }: NonNullable<Caveats["unwatched"]>) {
  return (
    <section class="entry" aria-label="Not watched">
      <ToneIcon tone={watched === "pending" ? "info" : "warning"} />
      <div>
        <h2>{heading}</h2>
        {reasons.map((reason) => (
          <p key={reason}>{reason}</p>
        ))}
      </div>
    </section>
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
