import { CircleAlert, Info, TriangleAlert, X } from "lucide-react";
import { type ReactNode, useState } from "react";
import { Button } from "./controls";

const ICONS = { info: Info, warning: TriangleAlert, error: CircleAlert };

/** Show a message styled by `severity`. If it is `closable`, `onClose` replaces the default of hiding it. */
export function Banner(props: {
  severity: keyof typeof ICONS;
  closable?: boolean;
  onClose?: () => void;
  actions?: ReactNode;
  children: ReactNode;
}) {
  const [closed, setClosed] = useState(false);
  const Icon = ICONS[props.severity];
  if (closed) return null;
  return (
    <div className={`banner ${props.severity}`} role={props.severity === "info" ? "note" : "alert"}>
      <Icon size={14} aria-hidden />
      <div className="banner-text">{props.children}</div>
      {props.actions}
      {props.closable && (
        <Button
          iconOnly
          icon={X}
          label="Dismiss"
          className="align-end"
          onClick={props.onClose ?? (() => setClosed(true))}
        />
      )}
    </div>
  );
}
