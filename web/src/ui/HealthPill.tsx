import { Fragment } from "react";
import type { Health } from "../api/generated";
import { formatNumber } from "../lib/format";
import {
  describeHealth,
  ELEMENT_KINDS,
  formatElementCount,
  getPillSegments,
  getStatistic,
  isObserved,
  STATISTICS,
} from "../lib/health";
import { showTooltip } from "./Overlays";

/** Show the color of the element `kind`. */
export function Swatch({ kind }: { kind: string }) {
  return <i className={`swatch kind-${kind}`} />;
}

function HealthDetails({ health, caption, countsOnly }: PillProps) {
  const isPartlyObserved = ELEMENT_KINDS.some((_, i) => health[i] < 0);
  const formatStatistic = (value: number) =>
    Number.isNaN(value) ? (isPartlyObserved ? "not observed" : "no finite element") : formatNumber(value, 6);
  return (
    <>
      {caption && <div className="muted">{caption}</div>}
      <dl className="key-values numbers">
        {ELEMENT_KINDS.map((kind, i) => (
          <Fragment key={kind.key}>
            <dt>
              <Swatch kind={kind.key} /> {kind.label}
            </dt>
            <dd className={kind.nonFinite && health[i] > 0 ? "non-finite" : ""}>
              {formatElementCount(health[i])}
            </dd>
          </Fragment>
        ))}
        {STATISTICS.slice(0, countsOnly ? 2 : 4).map((name) => (
          <Fragment key={name}>
            <dt>{name}</dt>
            <dd>{formatStatistic(getStatistic(health, name))}</dd>
          </Fragment>
        ))}
      </dl>
    </>
  );
}

interface PillProps {
  health: Health;
  caption?: string;
  countsOnly?: boolean;
}

/** Show the proportions of the element kinds in `health`, with counts and statistics in a tooltip. */
export function HealthPill(props: PillProps) {
  const { health } = props;
  return (
    <span
      className="pill"
      role="img"
      aria-label={`Health: ${describeHealth(health)}`}
      onPointerMove={(event) =>
        showTooltip(event, isObserved(health) ? <HealthDetails {...props} /> : "Health was not observed")
      }
    >
      {getPillSegments(health).map(({ key, fraction }) => (
        <i key={key} className={`kind-${key}`} style={{ flexGrow: fraction * 100 }} />
      ))}
    </span>
  );
}

/** Show the color of each element kind. */
export function Legend() {
  return (
    <ul className="legend" aria-label="Health legend">
      {ELEMENT_KINDS.map(({ key, label }) => (
        <li key={key}>
          <Swatch kind={key} /> {label}
        </li>
      ))}
    </ul>
  );
}
