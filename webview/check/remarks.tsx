import { Fragment } from "preact";
import type { Remark } from "../../src/quantize/verdict";

export function Remarks({ remarks }: { remarks: Remark[] }) {
  if (remarks.length === 0) return null;
  return (
    <dl class="effects">
      {remarks.map(({ recipes, effect }) => (
        <Fragment key={effect}>
          <dt>{recipes}</dt>
          <dd>{effect}</dd>
        </Fragment>
      ))}
    </dl>
  );
}
