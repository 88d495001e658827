/**
 * Warns that a stop is not exact. With several threads most stops are inexact, so the banner can be
 * dismissed.
 */

import { create } from "zustand";
import { useClient } from "../state/live";
import { Banner } from "../ui/Banner";

const useDismissedCaveat = create(() => ({ text: "" }));

function useCaveat() {
  return useClient((client) => client?.stop?.caveat);
}

/** Show a tag for an inexact stop. Clicking it restores the dismissed banner. */
export function CaveatTag() {
  const caveat = useCaveat();
  if (!caveat) return null;
  return (
    <button
      type="button"
      className="tag warning"
      title={caveat}
      onClick={() => useDismissedCaveat.setState({ text: "" })}
    >
      Not exact
    </button>
  );
}

/** Show why the current stop is not exact. */
export function CaveatBanner() {
  const caveat = useCaveat();
  const dismissed = useDismissedCaveat(({ text }) => text);
  if (!caveat || caveat === dismissed) return null;
  return (
    <div className="banner-overlay">
      <Banner severity="warning" closable onClose={() => useDismissedCaveat.setState({ text: caveat })}>
        <b>This stop is not exact.</b> {caveat}
      </Banner>
    </div>
  );
}
