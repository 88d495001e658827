/**
 * Keyboard shortcuts. A key clicks the button that declares it in `aria-keyshortcuts`, so the two cannot
 * disagree.
 */

function findShortcutButtons(): HTMLButtonElement[] {
  return [...document.querySelectorAll<HTMLButtonElement>("button[aria-keyshortcuts]")];
}

/** Return the keys and the label of each shortcut that is currently on the page. */
export function listShortcuts(): [keys: string, label: string][] {
  return findShortcutButtons().map((button) => [button.ariaKeyShortcuts ?? "", button.ariaLabel ?? ""]);
}

function formatKeyCombination({ key, shiftKey }: KeyboardEvent): string {
  return /^[a-z]$/i.test(key) ? `${shiftKey ? "Shift+" : ""}${key.toUpperCase()}` : key;
}

/** Install the global key handler, which ignores keys in text fields and dialogs. */
export function listenForShortcuts(): void {
  addEventListener("keydown", (event) => {
    const isTyping = (event.target as Element).matches("input[type=text], input[type=number], select");
    const isReserved = event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey;
    if (isTyping || isReserved || document.querySelector("dialog[open]")) return;
    const button = findShortcutButtons().find(
      ({ ariaKeyShortcuts }) => ariaKeyShortcuts === formatKeyCombination(event),
    );
    if (!button) return;
    event.preventDefault();
    button.click();
  });
}
