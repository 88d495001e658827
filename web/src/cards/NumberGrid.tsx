import { ArrowDown, ArrowLeft, ArrowRight, ArrowUp } from "lucide-react";
import type { GridDrawing } from "../api/generated";
import { formatInteger } from "../lib/format";
import { Button } from "../ui/controls";

/** Show one page of the elements of `grid`. `onMove` is called with the origin of the requested page. */
export function NumberGrid({
  grid,
  onMove,
}: {
  grid: GridDrawing;
  onMove: (top: number, left: number) => void;
}) {
  const {
    top,
    left,
    height,
    width,
    row_labels: rows,
    column_labels: columns,
    cells,
    marked: highlightedCell,
  } = grid;
  const isPartial = rows.length < height || columns.length < width;
  return (
    <>
      <div className="number-grid">
        <table aria-label="Number grid">
          <thead>
            <tr>
              <td />
              {columns.map((label) => (
                <th key={label}>{label}</th>
              ))}
            </tr>
          </thead>
          <tbody>
            {[...cells.entries()].map(([y, rowCells]) => (
              <tr key={y}>
                <th>{rows[y]}</th>
                {[...rowCells.entries()].map(([x, text]) => (
                  <td
                    key={x}
                    title={text}
                    className={/^(NaN|[+-]inf)$/.test(text) ? "non-finite" : ""}
                    aria-current={highlightedCell?.[0] === top + y && highlightedCell[1] === left + x}
                  >
                    {text}
                  </td>
                ))}
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      {isPartial && (
        <div className="flex-row">
          <span className="secondary grow truncate">
            {rows.length} of {formatInteger(height)} rows, {columns.length} of {formatInteger(width)} columns
          </span>
          <Button
            iconOnly
            icon={ArrowLeft}
            label="Previous columns"
            disabled={!left}
            onClick={() => onMove(top, Math.max(left - columns.length, 0))}
          />
          <Button
            iconOnly
            icon={ArrowRight}
            label="Next columns"
            disabled={left + columns.length >= width}
            onClick={() => onMove(top, left + columns.length)}
          />
          <Button
            iconOnly
            icon={ArrowUp}
            label="Previous rows"
            disabled={!top}
            onClick={() => onMove(Math.max(top - rows.length, 0), left)}
          />
          <Button
            iconOnly
            icon={ArrowDown}
            label="Next rows"
            disabled={top + rows.length >= height}
            onClick={() => onMove(top + rows.length, left)}
          />
        </div>
      )}
    </>
  );
}
