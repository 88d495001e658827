import type { SourceLocation } from "../api/generated";
import { getBaseName } from "../lib/format";
import { useDisplayedRecording } from "../state/recording";
import { SourceLine } from "../ui/SourceLine";

/** Warn about each of `paths` that was edited after its import. */
export function ModifiedSourceNotes({ paths }: { paths: (string | null | undefined)[] }) {
  return useDisplayedRecording()
    .frame.modified_sources.filter((path) => paths.includes(path))
    .map((path) => (
      <p key={path} className="note">
        {getBaseName(path)} was modified after its import, so the lines shown may not be those that ran.
      </p>
    ));
}

/** Show the user's line of an op and, for a model from an installed package, the `library` line too. */
export function OpSource(props: {
  file: string | null;
  line: number | null;
  text: string | null;
  library?: SourceLocation | null;
}) {
  const { file, line, text, library } = props;
  const hasLibraryLine = library && (library.file !== file || library.line !== line);
  return (
    <>
      <SourceLine file={file} line={line} text={text} />
      {hasLibraryLine && (
        <section className="library-line" aria-label="Library line">
          <h3>In the library's {library.function}</h3>
          <SourceLine file={library.file} line={library.line} text={library.source} />
        </section>
      )}
      <ModifiedSourceNotes paths={[file, library?.file]} />
    </>
  );
}
