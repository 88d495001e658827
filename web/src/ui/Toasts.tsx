import { create } from "zustand";

const useToast = create(() => ({ text: "" }));
let timer: number | undefined;

/** Show `text` for six seconds, replacing the current toast. */
export function showToast(text: string): void {
  useToast.setState({ text });
  clearTimeout(timer);
  timer = setTimeout(() => useToast.setState({ text: "" }), 6000);
}

/** Render the current toast in a live region. */
export function Toasts() {
  const text = useToast((state) => state.text);
  return <div aria-live="polite">{text && <div className="toast">{text}</div>}</div>;
}
