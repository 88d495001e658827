import { TensorCard } from "../cards/Card";
import { ExplainPanel } from "../explain/ExplainPanel";
import { useDisplayedRecording } from "../state/recording";
import { DEFAULT_CARD } from "../state/url";
import { useView } from "../state/view";
import { EmptyState } from "../ui/controls";
import { NodeDetailsCard } from "./NodeDetails";
import { ScopeDetailsCard } from "./ScopeDetails";

/** Show the right column: the explanation, the details of the selection, and the cards. */
export function Inspector() {
  const { watches, graph, frame } = useDisplayedRecording();
  const node = useView((view) => view.node);
  const tensor = useView((view) => view.tensor);
  const scope = useView((view) => view.scope);
  const isExplanationOpen = useView((view) => !!view.finding);
  const pinnedCards = useView((view) => view.cards);

  const defaultTensor =
    watches.list[watches.findByNode(node)[0]]?.tensor ??
    (graph.findNode(node) === undefined ? "" : `${node}:0`);
  const selectedTensor = tensor || defaultTensor;
  const temporaryCards =
    selectedTensor && !pinnedCards.some((card) => card.tensor === selectedTensor)
      ? [{ ...DEFAULT_CARD, tensor: selectedTensor }]
      : [];
  const showsScope =
    !node &&
    (scope ||
      frame.reports.length > 0 ||
      (watches.list.length > 0 && !pinnedCards.length && !selectedTensor));
  return (
    <section className="pane" aria-label="Inspector">
      <div className="scroll inspector">
        {isExplanationOpen && <ExplainPanel />}
        {showsScope && <ScopeDetailsCard scope={scope} />}
        {[...temporaryCards, ...pinnedCards].map((spec) => (
          <TensorCard
            key={`${spec.tensor} ${spec.variant}`}
            spec={spec}
            pinned={pinnedCards.includes(spec)}
          />
        ))}
        {node && <NodeDetailsCard />}
        {!node && !selectedTensor && !scope && !pinnedCards.length && !isExplanationOpen && (
          <EmptyState>Select a tensor or a node to see its values. Pin a card to keep it here.</EmptyState>
        )}
      </div>
    </section>
  );
}
