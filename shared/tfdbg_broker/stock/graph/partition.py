"""Converts one device's runtime graph, removing the nodes that the runtime and the debugger added."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping

import msgspec
from google.protobuf.message import DecodeError

from tfdbg_broker.common import limits
from tfdbg_broker.common.tensors import get_node_name
from tfdbg_broker.errors import UserError
from tfdbg_broker.proto.events import Gate, Node
from tfdbg_broker.proto.tfdbg_pb2 import GraphDef, NodeDef
from tfdbg_broker.stock.graph.rewrites import build_fusion_note
from tfdbg_broker.stock.tensors import DTYPE_NAMES

_CHAIN_SUFFIX = "/unary_ops_composition"  # added to the name of the last op of a fused chain
_RECEIVE_OPS = frozenset({"_Recv", "_HostRecv"})
_SEND_OPS = frozenset({"_Send", "_HostSend"})
_SINK_OPS = _SEND_OPS | {"_Retval", "_DeviceRetval"}
_FEED = re.compile(r"_arg_(.+)_(\d{1,9})_\d+|_recv_(.+)_(\d{1,9})")
_RUNTIME_SUFFIX = re.compile(r"(/_|_[SG])\d+$")
_NUMBERING = re.compile(r"^Func/|/_\d+(?=/|$)")
_TRANSFER = re.compile(r"edge_\d+_(.+)")
_ONEDNN = re.compile(r"^_Mkl(Native)?")
_MAX_SLOTS = 100_000  # outputs of one node


def _normalize_tensor_name(text: str) -> str:
    return text if ":" in text else f"{text}:0"


def _restore_user_name(name: str) -> str:
    return name.replace(_CHAIN_SUFFIX, "")


def _split_tensor_name(tensor: str) -> tuple[str, int]:
    node, _, slot = tensor.rpartition(":")
    if not (slot.isascii() and slot.isdigit() and len(slot) < 10 and int(slot) < _MAX_SLOTS):
        raise UserError(f"tensor name {tensor[:100]!r} has an invalid slot; expected 0 to {_MAX_SLOTS - 1:,}")
    return node, int(slot)


def _parse_feed_name(name: str) -> str | None:
    feed = _FEED.fullmatch(name)
    return f"{feed[1] or feed[3]}:{feed[2] or feed[4]}" if feed else None


def _get_string_attribute(node: NodeDef, attribute: str) -> str:
    return node.attr[attribute].s.decode(errors="replace")


def _describe_op(node: NodeDef) -> tuple[str, str | None]:
    """Return the public op type of `node`, and a note if it is a fusion of several ops."""
    op = node.op
    if not op.startswith("_"):
        return op, None
    op = _ONEDNN.sub("", op).replace("_Fused", "Fused")
    if chain := [name.decode(errors="replace") for name in node.attr["op_names"].list.s]:
        return chain[-1], build_fusion_note(chain)
    fused = [name.decode(errors="replace") for name in node.attr["fused_ops"].list.s]
    if not fused and "Fused" not in op.removeprefix("FusedBatchNorm"):
        return op, None
    return op, build_fusion_note([op.lstrip("_").removeprefix("Fused"), *fused] if fused else [])


def _infer_scope(name: str) -> str | None:
    """Return the scope of `name`, or None if the default applies.

    Lowered loops and branches number their nodes, as in `loop/enter/_5`, and those numbers are not user
    scopes.
    """
    return _NUMBERING.sub("", name).rpartition("/")[0] if "/_" in name else None


def _parse_graph_def(graph_def: bytes) -> list[NodeDef]:
    if len(graph_def) > limits.GRAPH_BYTES:
        raise UserError(f"a graph of {len(graph_def):,} bytes is above the limit of {limits.GRAPH_BYTES:,}")
    try:
        nodes = GraphDef.FromString(graph_def).node
    except DecodeError as error:
        raise UserError("a graph could not be decoded") from error
    if len(nodes) > limits.GRAPH_NODES:
        raise UserError(f"a graph of {len(nodes):,} nodes is above the limit of {limits.GRAPH_NODES:,}")
    return list(nodes)


class Partition:
    """One device's graph. Inputs in `nodes` still name receive ops, which `resolve_transfers` replaces."""

    def __init__(self, graph_def: bytes) -> None:
        self.nodes: dict[str, Node] = {}
        self.gates: list[Gate] = []
        self.sends: dict[str, str] = {}  # transfer to the tensor that is sent
        self.receives: dict[str, str] = {}  # a receive's output to its transfer

        self._runtime_nodes: dict[str, NodeDef] = {}
        self._copies: dict[str, str] = {}
        self._feeds: dict[str, str] = {}  # the runtime's tensor to the user's
        debug_nodes = self._classify_nodes(_parse_graph_def(graph_def))
        self._control_proxies = self._find_control_proxies()
        self._internal_nodes = self._find_internal_nodes()
        self._build_nodes(self._read_gates(debug_nodes))
        del self._runtime_nodes, self._copies  # they reference the entire message, including its constants

    def _classify_nodes(self, nodes: list[NodeDef]) -> list[NodeDef]:
        """Index the runtime, copy, feed and receive nodes among `nodes`, and return the debug nodes."""
        debug_nodes = []
        for node in nodes:
            name, op = node.name, node.op
            if len(name) > limits.NAME_CHARS:
                raise UserError(
                    f"a node name of {len(name):,} characters is above the limit of {limits.NAME_CHARS:,}"
                )
            if name.startswith("__dbg_"):
                debug_nodes.append(node)
            elif name.startswith("__copy_") and node.input:
                self._copies[name] = _normalize_tensor_name(node.input[0])
            else:
                self._runtime_nodes[name] = node
                if (op in _RECEIVE_OPS or op.endswith("Arg")) and (fed := _parse_feed_name(name)):
                    self._feeds[f"{name}:0"] = fed
                elif op in _RECEIVE_OPS:
                    self.receives[f"{name}:0"] = _get_string_attribute(node, "tensor_name")
        return debug_nodes

    def _resolve_inputs(self, node: NodeDef) -> tuple[str, ...]:
        tensors = (
            self._copies.get(text) or _normalize_tensor_name(text) for text in node.input if text[:1] != "^"
        )
        return tuple([self._feeds.get(tensor) or _restore_user_name(tensor) for tensor in tensors])

    def _get_sender_name(self, received: str) -> str:
        """Return the node that sends the tensor `received`. The transfer's name contains it."""
        transfer = _TRANSFER.fullmatch(self.receives[received])
        return transfer[1] if transfer else get_node_name(received)

    def _find_control_proxies(self) -> dict[str, str]:
        """Map each node that proxies a control dependency to the node that it represents.

        A control edge crosses devices as a dummy tensor, which an Identity converts back to a control edge.
        """
        proxies = {get_node_name(tensor): get_node_name(fed) for tensor, fed in self._feeds.items()}
        for name, node in self._runtime_nodes.items() if self.receives else ():
            if (
                node.op == "Identity"
                and (inputs := self._resolve_inputs(node))
                and inputs[0] in self.receives
            ):
                sender = self._get_sender_name(inputs[0])
                if _RUNTIME_SUFFIX.sub("", name) == sender:
                    proxies[name] = sender
        return proxies

    def _find_internal_nodes(self) -> set[str]:
        """Return the names of the nodes that the runtime added, and fill `sends`."""
        internal_nodes = {"_SOURCE", "_SINK", *self._control_proxies, *map(get_node_name, self.receives)}
        for name, node in self._runtime_nodes.items():
            if node.op not in _SINK_OPS and not name.startswith("_cloop"):
                continue
            internal_nodes.add(name)
            for tensor in self._resolve_inputs(node)[:1]:
                source = self._runtime_nodes.get(get_node_name(tensor))
                if source and source.op == "Const" and self._is_dummy(source, node):
                    internal_nodes.add(source.name)
                elif node.op in _SEND_OPS and not node.attr["client_terminated"].b:
                    self.sends[_get_string_attribute(node, "tensor_name")] = tensor
        return internal_nodes

    @staticmethod
    def _is_dummy(constant: NodeDef, consumer: NodeDef) -> bool:
        """Return whether the runtime added `constant` for `consumer`: a loop frame or a control transfer."""
        if consumer.op not in _SEND_OPS:
            return consumer.name.startswith("_cloop")
        return not _get_string_attribute(consumer, "tensor_name").endswith(f"_{constant.name}")

    def _read_gates(self, debug_nodes: list[NodeDef]) -> dict[str, dict[int, str | None]]:
        """Add a gate for each of `debug_nodes`, and return each watched node's dtypes by slot."""
        dtypes: defaultdict[str, dict[int, str | None]] = defaultdict(dict)
        fed = set(self._feeds.values())
        for debug_node in debug_nodes:
            watched = _get_string_attribute(debug_node, "tensor_name")
            node, slot = _split_tensor_name(watched)
            # If an output is fed, the value that the node computes for it is unused.
            tensor = self._feeds.get(
                watched, None if node in self._internal_nodes or watched in fed else watched
            )
            tensor = tensor and _restore_user_name(tensor)
            self.gates.append(Gate(node, slot, debug_node.op, debug_node.attr["gated_grpc"].b, tensor))
            if tensor is not None:
                node, slot = _split_tensor_name(tensor)
                dtypes[node][slot] = DTYPE_NAMES.get(debug_node.attr["T"].type)
        return dtypes

    def _build_nodes(self, dtypes: Mapping[str, Mapping[int, str | None]]) -> None:
        def get_output_dtypes(name: str) -> tuple[str | None, ...]:
            slots = dtypes.get(name, {})
            return tuple([slots.get(slot) for slot in range(max(slots, default=-1) + 1)])

        for tensor, fed in self._feeds.items():
            name, device = get_node_name(fed), self._runtime_nodes[get_node_name(tensor)].device
            self.nodes[name] = Node(name, "Placeholder", device, outputs=get_output_dtypes(name), role="feed")
        for name, node in self._runtime_nodes.items():
            if name in self._internal_nodes:
                continue
            control_inputs = [
                text[1:] for text in node.input if text[:1] == "^" and not text.startswith("^__dbg_")
            ]
            visible_controls = [
                other
                for other in control_inputs
                if other in self._control_proxies or other not in self._internal_nodes
            ]
            controls = tuple(
                sorted(
                    {
                        _restore_user_name(self._control_proxies.get(other, other))
                        for other in visible_controls
                    }
                )
            )
            op, note = _describe_op(node)
            name, inputs = _restore_user_name(name), self._resolve_inputs(node)
            self.nodes[name] = Node(
                name,
                op,
                node.device,
                inputs,
                controls,
                get_output_dtypes(name),
                _infer_scope(name),
                note=note,
                opaque=bool(note),
            )

    def resolve_transfers(self, sends: Mapping[str, str]) -> dict[str, Node]:
        """Return the nodes, with each received input replaced by its source tensor in `sends`.

        For a transfer that `sends` lacks, slot 0 of the sender is assumed.
        """
        sources = {}
        for received, transfer in self.receives.items():
            sender = self._get_sender_name(received)
            sources[received] = (
                sends.get(transfer) or _parse_feed_name(sender) or f"{_restore_user_name(sender)}:0"
            )
        nodes = dict(self.nodes)
        for name, node in self.nodes.items() if sources else ():
            if not sources.keys().isdisjoint(node.inputs):
                inputs = tuple(sources.get(tensor, tensor) for tensor in node.inputs)
                nodes[name] = msgspec.structs.replace(node, inputs=inputs)
        return nodes

    def compute_fingerprint(self) -> str:
        """Return a hash that is equal for every transmission of one graph, unlike TensorFlow's own."""
        nodes = self.resolve_transfers({})
        gates = sorted((gate.node, gate.slot, gate.debug_op, gate.gated) for gate in self.gates)
        content = msgspec.msgpack.encode([[nodes[name] for name in sorted(nodes)], gates])
        return hashlib.blake2b(content, digest_size=8).hexdigest()
