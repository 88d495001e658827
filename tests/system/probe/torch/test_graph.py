"""Names, scopes, source lines and reports."""

import json
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.broker import COMMAND
from tests.support.recordings import find_nodes, get_last_recording, get_source_line
from tests.support.torch_programs import build_perceptron, make_batches, record_program, train
from tfdbg_broker.errors import UserError
from tfdbg_broker.probe.torch import attach


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, hidden):
        activation = torch.tanh(self.fc(hidden))
        return hidden + activation


class ResidualNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([ResidualBlock(), ResidualBlock()])
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def test_parameters_gradients_and_updates_have_named_timelines(broker):
    data = make_batches(3)

    def run_program(model, probe):
        optimizer, snapshots = torch.optim.AdamW(model.parameters()), []
        weight = model.blocks[1].fc.weight
        for batch in data:
            before = weight.tolist()
            train(model, [batch], optimizer)
            snapshots.append((before, weight.grad.tolist(), weight.tolist()))
        return snapshots

    recording, snapshots = record_program(broker, run_program, ResidualNet)
    assert recording.run_count == 3
    for suffix, expected in zip(("", ".grad", ".update"), zip(*snapshots, strict=True), strict=True):
        timeline = recording[f"blocks.1.fc.weight{suffix}:0"]
        assert timeline[:].tolist() == list(expected)
        assert timeline.runs.tolist() == [0, 1, 2]
    nodes = recording.graph.nodes
    roles = [nodes[f"head.bias{suffix}"].role for suffix in ("", ".grad", ".update")]
    assert roles == ["weight", "gradient", "update"]
    assert nodes["head.bias.grad"].weight == "head.bias"
    assert nodes["head.bias.exp_avg"].scope == "head/optimizer/bias"
    np.testing.assert_array_equal(recording["x:0"][:], torch.stack(data))
    assert recording.run(2).kind.fetches == ("mean:0",)
    assert recording.run(2).kind.phase == "train"


def test_modules_are_nested_scopes_and_backward_ops_link_to_forward_lines(broker):
    data = make_batches()
    recording, _ = record_program(broker, lambda model, probe: train(model, data), ResidualNet)
    graph = recording.graph
    assert set(graph.scopes[""].scopes) == {"blocks", "head", "backward"}
    assert graph.scopes["blocks"].scopes == ["blocks/0", "blocks/1"]
    assert graph.nodes["blocks/1/add"].inputs == ("blocks/0/add:0", "blocks/1/tanh:0")
    assert graph.nodes["blocks.0.fc.weight"].scope == "blocks/0/fc"
    backward = graph.nodes["blocks/1/backward/tanh_backward"]
    assert backward.forward == "blocks/1/tanh"
    assert backward.inputs[1] == "blocks/1/tanh:0"
    assert get_source_line(recording, backward) == "activation = torch.tanh(self.fc(hidden))"
    assert {node.forward for node in find_nodes(recording, op="mm")} == {
        f"{scope}/addmm" for scope in ("head", "blocks/0/fc", "blocks/1/fc")
    }
    assert "class ResidualBlock(nn.Module):" in recording.sources[__file__]


def test_graph_export_contains_marked_scopes_and_reports(broker):
    class ScopedBlock(ResidualBlock):
        def forward(self, hidden):
            with self.probe.scope("mixing"):
                mixed = self.fc(hidden).sin()
                self.probe.report(spread=mixed.std())
            return mixed

    data = make_batches()

    def run_program(model, probe):
        model[0].probe = probe
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for batch in data:
            losses += train(model, [batch], optimizer)
            probe.report(loss=torch.tensor(losses[-1], dtype=torch.float64))
        return losses

    recording, losses = record_program(broker, run_program, lambda: nn.Sequential(ScopedBlock()))
    assert recording.graph.nodes["0.fc.weight"].scope == "0/mixing/fc"
    assert recording.graph.nodes["0/mixing/backward/cos"].forward == "0/mixing/sin"
    assert recording.reports["loss"].values.tolist() == losses
    assert (
        recording.reports["loss"].runs.tolist()
        == recording.reports["0/mixing/spread"].runs.tolist()
        == [0, 1]
    )
    output_path = broker.store.parent / "graph.json"
    command = [COMMAND, "export", broker.store, "--graph", "-o", output_path]
    subprocess.run(command, check=True)
    scopes = {scope["name"]: scope for scope in json.loads(output_path.read_text())["scopes"]}
    assert "spread" in json.dumps(scopes["0/mixing"])
    assert all(kind in json.dumps(scopes["0/mixing/fc"]) for kind in ("weight", "activation", "gradient"))


def test_scope_works_as_a_decorator_inside_marked_runs(broker):
    with attach(broker.address) as probe:

        @probe.scope("doubling")
        def double_tensor(tensor):
            return tensor * 2

        for step in range(3):
            with probe.run():
                double_tensor(torch.full((2,), step))
            double_tensor(torch.ones(1))
    recording = get_last_recording(broker)
    assert recording["doubling/mul"][:].tolist() == [[0, 0], [2, 2], [4, 4]]
    assert recording.tensors == ["full:0", "doubling/mul:0"]


def test_unregistered_models_are_named_by_class(broker):
    data = make_batches(1)
    with attach(broker.address):
        train(ResidualNet(), data)
    graph = get_last_recording(broker).graph
    assert graph.nodes["ResidualNet.head.weight"].scope == "ResidualNet/head"
    assert "ResidualNet/blocks/1/tanh" in graph.nodes
    assert not {"empty", "uniform_"} & {node.op for node in graph.nodes.values()}


def test_backward_op_links_to_a_forward_op_of_an_earlier_run(broker):
    generator, discriminator, (noise,) = (
        nn.Sequential(nn.Linear(4, 4), nn.Tanh()),
        build_perceptron(),
        make_batches(1),
    )
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (discriminator, generator)]
    with attach(broker.address, model={"generator": generator, "discriminator": discriminator}):
        fake = generator(noise)
        for optimizer, batch in zip(optimizers, (fake.detach(), fake), strict=True):
            discriminator(batch).mean().backward()
            optimizer.step()
    recording = get_last_recording(broker)
    assert recording["generator.0.weight.update"].runs.tolist() == [1]
    assert recording["discriminator.0.weight.update"].runs.tolist() == [0]
    assert recording.graph.nodes["generator/1/backward/tanh_backward"].forward == "generator/1/tanh"


def test_manual_update_of_a_plain_tensor_is_recorded(broker):
    data = make_batches(3)

    def run_program(_, probe):
        weight, updated_weights = torch.ones(4, 1, requires_grad=True), []
        for batch in data:
            with probe.run():
                (batch @ weight).square().mean().backward()
                weight.data -= 0.1 * weight.grad
                weight.grad = None
            updated_weights.append(weight.tolist())
        return updated_weights

    recording, updated_weights = record_program(broker, run_program)
    assert recording["weight.update"][:].tolist() == updated_weights
    assert len(recording["weight.grad"]) == 3


def test_model_cast_inside_the_block_keeps_its_names(broker):
    data = [batch.double() for batch in make_batches()]
    recording, _ = record_program(broker, lambda model, probe: train(model.double(), data), build_perceptron)
    assert recording["0.weight"][:].dtype == np.float64
    assert len(recording["0.weight"]) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "resnet"}, "model= takes a torch.nn.Module"),
        ({"address": nn.ReLU()}, r"write attach\(model=model\)"),
        ({"address": "http://localhost:6006/?token=1"}, "not a debugger address"),
    ],
)
def test_attach_rejects_invalid_arguments(arguments, message):
    with pytest.raises(UserError, match=message):
        attach(**arguments)


def test_report_rejects_a_non_scalar_tensor(broker):
    with attach(broker.address) as probe, pytest.raises(UserError, match=r"loss= has shape \[3\]"):
        probe.report(loss=torch.ones(3))
