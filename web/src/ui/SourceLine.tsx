import { getBaseName } from "../lib/format";
import { showSource } from "../state/view";

/** Show a source line as a button that calls `onOpen`, or by default opens the source view. */
export function SourceLine(props: {
  file: string | null;
  line: number | null;
  text: string | null;
  onOpen?: () => void;
}) {
  const { file, line } = props;
  if (!file || !line) return null;
  return (
    <button
      type="button"
      className="source-line"
      title={file}
      onClick={props.onOpen ?? (() => showSource(file, line))}
    >
      <span className="link">
        {getBaseName(file)}:{line}
      </span>
      <code>{props.text?.trim()}</code>
    </button>
  );
}
