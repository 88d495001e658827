"""Reconstruction of the user's graph from the runtime graphs of real TensorFlow versions."""

import numpy as np
import pytest

from tfdbg_broker.analysis.scope_statistics import compute_scope_statistics
from tfdbg_broker.common.tensors import get_node_name
from tfdbg_broker.errors import UserError
from tfdbg_broker.graph import Graph
from tfdbg_broker.stock.graph.merge import KEEP_NODES_CODE
from tfdbg_broker.stock.tracebacks import parse_sources, parse_stacks


@pytest.fixture
def recordings(either_session_dumps):
    return either_session_dumps.recordings


def test_graph_omits_debugger_and_runtime_nodes(recordings):
    for recording in recordings.values():
        nodes = recording.graph.nodes
        for node in nodes.values():
            assert not node.name.startswith("_")
            assert not node.op.startswith(("_", "Copy", "Debug"))
            assert {*map(get_node_name, node.inputs), *node.control_inputs} <= nodes.keys()
        assert set(map(get_node_name, recording.tensors)) <= nodes.keys()


def test_intermediate_feeds_keep_their_names(recordings):
    recording = recordings["feeds"]
    nodes = recording.graph.nodes
    assert (nodes["in_1"].role, nodes["block/inner"].role) == ("feed", "feed")
    assert nodes["add"].inputs == ("halves:0", "halves:1")
    np.testing.assert_array_equal(recording["halves:1"][:], [recording["in_1:0"][0, :, :2]])


def test_partitions_merge_across_data_and_control_edges(recordings):
    nodes = recordings["devices"].graph.nodes
    assert nodes.keys() == {"x", "halves", "halves/split_dim", "before", "far", "near"}
    assert (nodes["far"].inputs, nodes["far"].control_inputs) == (("halves:1",), ("before",))
    assert nodes["near"].inputs == ("far:0",)
    assert (nodes["far"].device[-5:], nodes["near"].device[-5:]) == ("CPU:1", "CPU:0")


@pytest.mark.parametrize("name", ["reference", "resource", "optimized", "split"])
def test_weight_gradient_and_update_roles_are_inferred(recordings, name):
    recording = recordings[name]
    nodes, weights = recording.graph.nodes.values(), {"dense/kernel", "dense/bias"}
    assert {node.weight for node in nodes if node.role == "gradient"} == weights
    assert {node.weight for node in nodes if node.role == "update"} >= weights
    assert {node.forward for node in nodes} >= {"layer/MatMul", "layer/Relu", "Square"}
    statistics = compute_scope_statistics(recording, recording.get_run_rows(0))
    assert sum(statistics["dense"]["weight"][:6]) == sum(statistics[""]["weight"][:6]) == 15
    assert sum(statistics["dense"]["gradient"][:6]) == 15
    assert statistics["layer"]["activation"].max == recording["layer/Relu:0"][0].max()
    assert not any("activation" in healths for scope, healths in statistics.items() if "_grad" in scope)


def test_fused_node_has_note_and_suggested_config_prevents_fusion(recordings):
    fused, unfused = recordings["optimized"], recordings["resource"]
    assert "MatMul, BiasAdd, Relu" in fused.graph.nodes["layer/Relu"].note
    [notice] = [notice for notice in fused.notices if notice.code == "optimized"]
    assert all(line in notice.text for line in KEEP_NODES_CODE.splitlines())
    assert {"layer/MatMul", "layer/BiasAdd"} <= unfused.graph.nodes.keys() - fused.graph.nodes.keys()
    assert "optimized" not in [notice.code for notice in unfused.notices]


def test_fused_chain_keeps_name_of_last_op(recordings):
    recording = recordings["log_of_zero"]
    assert (recording.graph.nodes["log"].op, recording.graph.nodes["log"].inputs) == ("Log", ("x:0",))
    assert recording["log:0"].health["neg_inf"].tolist() == [1]


@pytest.mark.parametrize("name", ["flow_v1", "flow_v2"])
def test_control_flow_records_iterations_and_omits_untaken_branch(recordings, name):
    recording = recordings[name]
    nodes = recording.graph.nodes.values()
    [grow] = [node for node in nodes if node.op == "Mul" and not node.name.startswith("gradients")]
    assert recording[f"{grow.name}:0"][:].tolist() == [2, 4, 8]
    assert grow.name in {node.forward for node in nodes}
    assert [node.role for node in nodes].count("feed") == 1
    untaken = [node.name for node in nodes if node.op == "Neg"]
    assert untaken
    assert not any(f"{name}:0" in recording for name in untaken)


def test_nodes_and_lines_map_in_both_directions(either_session_dumps):
    directory, line = either_session_dumps.directory, either_session_dumps.find_line("# the layer")
    stacks = parse_stacks((directory / "traceback.pb").read_bytes())
    [source] = parse_sources((directory / "source.pb").read_bytes())
    graph = Graph(either_session_dumps.recordings["reference"].graph_parts, [stacks])
    assert source.lines[line - 1].endswith("# the layer")
    for name in ("layer/Relu", "gradients/layer/Relu_grad/ReluGrad"):
        assert (graph.line(name).file, graph.line(name).line) == (source.path, line)
    assert {"layer/MatMul", "gradients/layer/Relu_grad/ReluGrad"} <= set(graph.nodes_at(source.path, line))
    assert "loss" not in graph.nodes_at(source.path, line)
    caller, inner = [frame for frame in graph.stack("loss") if frame.user]
    assert (caller.function, inner.function) == ("<module>", "dump_dense_model")
    assert "loss" in graph.nodes_at(source.path, caller.line)
    assert graph.count_nodes_by_line(source.path)[line] == len(graph.nodes_at(source.path, line))
    assert "dense/kernel/Assign" in graph.missing_nodes
    with pytest.raises(UserError, match="traceback"):
        parse_stacks((directory / "traceback.pb").read_bytes()[:-7])
