"""Merges the per-device runtime graphs of a stock client into the graph that the user wrote."""

from tfdbg_broker.proto.events import GraphPart, Node, Notice
from tfdbg_broker.stock.graph.partition import Partition
from tfdbg_broker.stock.graph.rewrites import get_optimizer_rewrite
from tfdbg_broker.stock.graph.roles import assign_roles

KEEP_NODES_CODE = """\
config = tf.compat.v1.ConfigProto()
config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
config.graph_options.rewrite_options.disable_meta_optimizer = True
sess = tf.compat.v1.Session(config=config)"""
_KEEP_NODES_ADVICE = f"To keep every node, create the session with: {'; '.join(KEEP_NODES_CODE.splitlines())}"
_MAX_LINKED_PARTITIONS = 256  # partitions that may still be joined to a later one


class PartitionMerger:
    """The partitions of one client, joined across devices as they arrive."""

    def __init__(self) -> None:
        # By fingerprint, oldest first: each partition, with its nodes as last emitted.
        self._linked: dict[str, tuple[Partition, dict[str, Node]]] = {}

    def add_partition(self, graph_def: bytes) -> list[GraphPart]:
        """Add the serialized `graph_def`, and return its graph part followed by any amendments.

        The amendments update earlier parts that exchange tensors with it.
        """
        partition = Partition(graph_def)
        fingerprint = partition.compute_fingerprint()
        self._linked.pop(fingerprint, None)
        group = {fingerprint: partition, **self._find_linked_partitions(partition)}
        sends = {key: tensor for member in reversed(group.values()) for key, tensor in member.sends.items()}
        resolved_nodes = {key: member.resolve_transfers(sends) for key, member in group.items()}
        merged_nodes = assign_roles(
            {name: node for nodes in resolved_nodes.values() for name, node in nodes.items()}
        )

        parts = []
        for key, member in group.items():
            nodes = {name: merged_nodes[name] for name in resolved_nodes[key]}
            if member is partition:
                parts.append(GraphPart(key, list(nodes.values()), partition.gates))
            elif changed := [node for name, node in nodes.items() if node != self._linked[key][1][name]]:
                parts.append(GraphPart(key, changed))
            if member.sends or member.receives:
                self._linked[key] = member, nodes
        if len(self._linked) > _MAX_LINKED_PARTITIONS:
            del self._linked[next(iter(self._linked))]
        return parts

    def _find_linked_partitions(self, partition: Partition) -> dict[str, Partition]:
        """Return the latest partitions that share transfers with `partition`, directly or transitively."""
        linked_partitions: dict[str, Partition] = {}
        sent, received, names = set(partition.sends), set(partition.receives.values()), set(partition.nodes)
        previous_count = -1
        while previous_count < len(linked_partitions):
            previous_count = len(linked_partitions)
            for key, (other, _) in reversed(self._linked.items()):
                is_linked = not (
                    received.isdisjoint(other.sends) and sent.isdisjoint(other.receives.values())
                )
                # Partitions of one graph share no node. An unrelated graph may reuse a transfer name.
                if key not in linked_partitions and is_linked and names.isdisjoint(other.nodes):
                    linked_partitions[key] = other
                    sent.update(other.sends)
                    received.update(other.receives.values())
                    names.update(other.nodes)
        return linked_partitions


def build_optimizer_notices(part: GraphPart) -> list[Notice]:
    """Return a notice if TensorFlow's optimizer fused or generated any node of `part`."""
    rewrites = [(node.name, rewrite) for node in part.nodes if (rewrite := get_optimizer_rewrite(node))]
    rewritten = [name for name, rewrite in rewrites if rewrite == "fused"] or [name for name, _ in rewrites]
    if not rewritten:
        return []
    text = f"TensorFlow's optimizer fused or removed some of your nodes, for example at {rewritten[0]}."
    return [Notice("optimized", f"{text} {_KEEP_NODES_ADVICE}", len(rewritten))]
