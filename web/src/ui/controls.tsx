import { Check, Copy, type LucideIcon, X } from "lucide-react";
import { type ComponentProps, type ReactNode, useEffect, useRef, useState } from "react";
import { showToast } from "./Toasts";

interface ButtonProps extends ComponentProps<"button"> {
  label: string;
  icon?: LucideIcon;
  /** Show only the icon. The label remains the accessible name and the tooltip. */
  iconOnly?: boolean;
  shortcut?: string;
}

/** Render a button with a `label`, an optional `icon` and an optional keyboard `shortcut`. */
export function Button({ label, icon: Icon, iconOnly, shortcut, className = "", ...rest }: ButtonProps) {
  return (
    <button
      type="button"
      className={`${iconOnly ? "icon-button" : "button"} ${className}`}
      aria-label={label}
      aria-keyshortcuts={shortcut}
      title={shortcut ? `${label} (${shortcut})` : iconOnly ? label : undefined}
      {...rest}
    >
      {Icon && <Icon size={14} aria-hidden />}
      {!iconOnly && label}
    </button>
  );
}

/** Render a button that is styled as a link. */
export function Link({ className = "", ...rest }: ComponentProps<"button">) {
  return <button type="button" className={`link ${className}`} {...rest} />;
}

/** Render a text input without spell checking or autocompletion. */
export function TextInput(props: ComponentProps<"input">) {
  return <input type="text" spellCheck={false} autoComplete="off" {...props} />;
}

/** Render a text input that calls `onCommit` on Enter or blur, so that incomplete input causes no error. */
export function Field({
  value,
  onCommit,
  ...rest
}: ComponentProps<"input"> & { value: string; onCommit: (text: string) => void }) {
  const [draft, setDraft] = useState<string | null>(null);
  const commitDraft = () => {
    if (draft !== null && draft !== value) onCommit(draft);
    setDraft(null);
  };
  return (
    <TextInput
      {...rest}
      value={draft ?? value}
      onChange={(event) => setDraft(event.target.value)}
      onBlur={commitDraft}
      onKeyDown={(event) => {
        if (event.key === "Enter") commitDraft();
        if (event.key === "Escape") setDraft(null);
      }}
    />
  );
}

/** Render a drop-down list of `options`, each a pair of a value and its text. */
export function Select<T extends string>(props: {
  label: string;
  value: T;
  options: readonly (readonly [T, string])[];
  onChange: (value: T) => void;
  className?: string;
  title?: string;
}) {
  return (
    <select
      aria-label={props.label}
      title={props.title ?? props.label}
      className={props.className}
      value={props.value}
      onChange={(event) => props.onChange(event.target.value as T)}
    >
      {props.options.map(([value, text]) => (
        <option key={value} value={value}>
          {text}
        </option>
      ))}
    </select>
  );
}

/** Render a modal dialog, and focus its `data-autofocus` element. */
export function Dialog(props: {
  title: string;
  onClose: () => void;
  className?: string;
  children: ReactNode;
}) {
  const ref = useRef<HTMLDialogElement>(null);
  useEffect(() => {
    ref.current?.showModal();
    ref.current?.querySelector<HTMLElement>("[data-autofocus]")?.focus();
  }, []);
  return (
    <dialog ref={ref} className={props.className} aria-label={props.title} onClose={props.onClose}>
      <header>
        <h2 className="truncate">{props.title}</h2>
        <Button iconOnly icon={X} label="Close" onClick={props.onClose} />
      </header>
      {props.children}
    </dialog>
  );
}

/** Show `code` with a copy button, whose accessible name includes `label`. */
export function Snippet({ code, label }: { code: string; label: string }) {
  const [copied, setCopied] = useState(false);
  const copyCode = async () => {
    try {
      await navigator.clipboard.writeText(code);
      setCopied(true);
      setTimeout(() => setCopied(false), 1500);
    } catch {
      showToast("The browser denied access to the clipboard. Select the text and copy it manually.");
    }
  };
  return (
    <div className="snippet">
      <pre>{code}</pre>
      <Button iconOnly icon={copied ? Check : Copy} label={`Copy ${label}`} onClick={copyCode} />
    </div>
  );
}

/** Render the placeholder of an empty pane, which states why it is empty and what to do. */
export function EmptyState({ children }: { children: ReactNode }) {
  return <div className="empty">{children}</div>;
}

/** Render an error message as an alert. */
export function ErrorMessage({ children }: { children: ReactNode }) {
  return (
    <p className="error-message" role="alert">
      {children}
    </p>
  );
}

/** Show `text` truncated at its start, because the end distinguishes it from similar names. */
export function TruncatedName({ text }: { text: string }) {
  return (
    <span className="name" title={text}>
      <bdi>{text}</bdi>
    </span>
  );
}
