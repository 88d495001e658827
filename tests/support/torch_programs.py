"""Runs a PyTorch program with and without the probe, and checks the invariants of every recording."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from tests.support.recordings import NoProbe, assert_finished, get_last_recording, list_run_tensors
from tfdbg_broker.probe.torch import attach


def build_perceptron():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


def make_batches(count=2, shape=(5, 4)):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator) for _ in range(count)]


def train(model, data, optimizer=None, compute_loss=lambda output: output.float().square().mean()):
    """Train `model` on the batches in `data`, and return each step's loss."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for batch in data:
        optimizer.zero_grad()
        loss = compute_loss(model(batch))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def to_bits(tree):
    def convert_leaf(leaf):
        if not isinstance(leaf, torch.Tensor):
            return repr(leaf)
        flat = leaf.detach().to_dense().resolve_conj().resolve_neg().flatten().clone()
        return leaf.dtype, leaf.shape, flat.view(torch.uint8).numpy(force=True).tobytes()

    return [convert_leaf(leaf) for leaf in tree_leaves(tree)]


def record_program(broker, program, build=lambda: None):
    """Run `program(model, probe)` without and with the probe, and assert bitwise equal results.

    `build` creates the model. Return the recording in `broker`, and the result under the probe.
    """

    def serialize_state(model, result):
        state = [(weight, weight.grad) for weight in model.parameters()] if model is not None else []
        buffers = list(model.buffers()) if model is not None else []
        return to_bits([result, state, buffers, torch.get_rng_state()])

    torch.manual_seed(0)
    model = build()
    expected = serialize_state(model, program(model, NoProbe()))
    torch.manual_seed(0)
    model = build()
    with attach(broker.address, model=model) as probe:
        result = program(model, probe)
    assert serialize_state(model, result) == expected, "debugging changed the results"
    recording = get_last_recording(broker)
    assert_complete(recording)
    return recording, result


def assert_complete(recording):
    """Assert that every watchable tensor of `recording` has one entry per run, after its inputs."""
    assert_finished(recording)
    for run in recording.runs:
        nodes = recording.graph.get_run_nodes(run.kind.graphs) if run.kind.graphs else {}
        order = list_run_tensors(recording, run.run)
        indices = {tensor: index for index, tensor in enumerate(order)}
        outputs = {
            f"{name}:{slot}": dtype for name, node in nodes.items() for slot, dtype in enumerate(node.outputs)
        }
        assert sorted(order) == sorted(tensor for tensor, dtype in outputs.items() if dtype)
        for tensor, index in indices.items():
            node = nodes[tensor.rpartition(":")[0]]
            assert node.forward is None or node.forward in recording.graph.nodes
            for source in node.inputs if node.role != "feed" else ():
                assert source in outputs, f"{tensor} reads {source}, which run {run.run} lacks"
                assert indices.get(source, -1) < index
