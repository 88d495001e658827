import { Fragment, memo, type ReactNode } from "react";
import { Group, Panel, Separator, useDefaultLayout } from "react-resizable-panels";
import { GraphPane } from "../graph/GraphPane";
import { Inspector } from "../inspect/Inspector";
import { Conditions } from "../nodes/Conditions";
import { NodeList } from "../nodes/NodeList";
import { SourceView } from "../source/SourceView";
import { setView, useView } from "../state/view";
import { RunsTable } from "../tables/RunsTable";
import { TensorTable } from "../tables/TensorTable";

const TABS = [
  { id: "", label: "Tensors", key: "1", Content: TensorTable },
  { id: "source", label: "Source", key: "2", Content: SourceView },
  { id: "runs", label: "Runs", key: "3", Content: RunsTable },
];

function Tabs() {
  const selectedTabId = useView((view) => view.tab);
  const activeTab = TABS.find(({ id }) => id === selectedTabId) ?? TABS[0];
  const tabs = (
    <div role="tablist">
      {TABS.map(({ id, label, key }) => (
        <button
          key={id}
          type="button"
          role="tab"
          aria-label={label}
          aria-selected={id === activeTab.id}
          aria-keyshortcuts={key}
          onClick={() => setView({ tab: id })}
        >
          {label}
        </button>
      ))}
    </div>
  );
  return (
    <section className="pane" aria-label={activeTab.label}>
      <activeTab.Content tabs={tabs} />
    </section>
  );
}

/**
 * Lay out `panes`, each with its default size in percent. The browser persists the sizes that the user sets.
 */
function SplitPanes(props: { orientation: "horizontal" | "vertical"; panes: [string, number, ReactNode][] }) {
  const { defaultLayout, onLayoutChanged } = useDefaultLayout({ id: props.orientation });
  return (
    <Group orientation={props.orientation} defaultLayout={defaultLayout} onLayoutChanged={onLayoutChanged}>
      {props.panes.map(([id, percent, content], index) => (
        <Fragment key={id}>
          {index > 0 && <Separator className="separator" aria-label={`Resize ${id}`} />}
          <Panel id={id} defaultSize={`${percent}%`} minSize={120} collapsible className="panel">
            {content}
          </Panel>
        </Fragment>
      ))}
    </Group>
  );
}

/** Lay out the node list, the graph, the tables and the inspector. */
export const Workspace = memo(function Workspace() {
  const leftColumn = (
    <>
      <NodeList />
      <Conditions />
    </>
  );
  const centerColumn = (
    <SplitPanes
      orientation="vertical"
      panes={[
        ["graph", 60, <GraphPane key="graph" />],
        ["tables", 40, <Tabs key="tables" />],
      ]}
    />
  );
  return (
    <main>
      <SplitPanes
        orientation="horizontal"
        panes={[
          ["nodes", 18, leftColumn],
          ["middle", 52, centerColumn],
          ["cards", 30, <Inspector key="cards" />],
        ]}
      />
    </main>
  );
});
