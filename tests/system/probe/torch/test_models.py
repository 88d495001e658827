"""Common model structures are recorded, and `record_program` checks that results are bitwise equal."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from tests.support.recordings import find_nodes, get_last_recording, get_source_line, list_nonfinite_tensors
from tests.support.torch_programs import build_perceptron, make_batches, record_program, train
from tfdbg_broker.probe.torch import attach

BATCHES = make_batches(4)


def train_on_batches(model, probe):
    return train(model, BATCHES)


class SiameseModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower, self.tied, self.frozen = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.tower.weight
        self.frozen.requires_grad_(False)

    def forward(self, x):
        return self.frozen(self.tied(self.tower(x) - self.tower(-x)))


def test_reused_modules_and_shared_or_frozen_parameters_have_correct_nodes(broker):
    recording, _ = record_program(broker, train_on_batches, SiameseModel)
    nodes = recording.graph.nodes
    assert nodes["sub"].inputs == ("tower/addmm:0", "tower/addmm_1:0")
    assert nodes["tied/t"].inputs == ("tower.weight:0",)
    assert [len(recording[name]) for name in ("tower.weight.grad", "frozen.weight")] == [4, 4]
    assert not {"tied.weight", "frozen.weight.grad", "frozen.weight.update"} & nodes.keys()


class StructuredOutputModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.LSTM(4, 3)

    def forward(self, batch):
        sequence, (hidden, cell) = self.memory(batch["words"])
        return {"sequence": sequence, "state": (hidden, cell), "top": sequence.max(0)}


def test_nested_model_outputs_are_results_under_no_grad(broker):
    def run_program(model, probe):
        train(model, [{"words": BATCHES[0]}], compute_loss=lambda output: output["top"].values.sum())
        with torch.no_grad():
            return model({"words": BATCHES[1]})

    recording, output = record_program(broker, run_program, StructuredOutputModel)
    results = [recording[name][-1] for name in recording.run(1).kind.fetches]
    expected = [output["sequence"], *output["state"], *output["top"]]
    assert [result.tolist() for result in results] == [tensor.tolist() for tensor in expected]
    assert recording["batch.words"].runs.tolist() == [0, 1]
    assert recording["memory.weight_hh_l0.grad"].runs.tolist() == [0]


class BranchingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        if x.sum() > 0:
            x = x.exp()
        return self.fc(x).exp()


def test_run_graph_contains_only_the_executed_branch(broker):
    data = [-torch.ones(1, 4), torch.ones(2, 4), -torch.ones(3, 4)]
    recording, _ = record_program(broker, lambda model, probe: train(model, data), BranchingModel)
    by_line = {get_source_line(recording, node): node.name for node in find_nodes(recording, op="exp")}
    assert recording[by_line["x = x.exp()"]].runs.tolist() == [1]
    assert recording[by_line["return self.fc(x).exp()"]].runs.tolist() == [0, 1, 2]
    taken = [
        by_line["x = x.exp()"] in recording.graph.get_run_nodes(run.kind.graphs) for run in recording.runs
    ]
    assert taken == [False, True, False]


def test_inference_mode_records_the_model_output(broker):
    def run_program(model, probe):
        with torch.inference_mode():
            return model(BATCHES[0])

    recording, output = record_program(broker, run_program, build_perceptron)
    np.testing.assert_array_equal(recording[recording.run(0).kind.fetches[0]][0], output)


def test_autocast_records_bfloat16(broker):
    def run_program(model, probe):
        with torch.autocast("cpu", torch.bfloat16):
            return train_on_batches(model, probe)

    recording, _ = record_program(broker, run_program, build_perceptron)
    assert recording["0/addmm"][:].dtype == ml_dtypes.bfloat16
    assert recording["0.weight.grad"][:].dtype == np.float32


class CheckpointedModel(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.reentrant = nn.Linear(4, 4), reentrant
        self.middle = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh())

    def forward(self, x):
        return checkpoint(self.middle, self.first(x), use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_records_recomputed_ops(broker, reentrant):
    recording, _ = record_program(broker, train_on_batches, lambda: CheckpointedModel(reentrant))
    np.testing.assert_array_equal(recording["middle/2/recomputed/tanh"][:], recording["middle/2/tanh"][:])
    (backward,) = find_nodes(recording, op="tanh_backward")
    assert recording.graph.nodes[backward.forward].op == "tanh"
    assert backward.scope.startswith("middle/2/")
    assert [len(recording[f"{name}.weight.grad"]) for name in ("first", "middle.0")] == [4, 4]
    assert recording.run(0).kind.fetches == ("mean:0",)


def test_sparse_gradient_is_recorded_dense(broker):
    words = [torch.tensor([1, 3, 3])]

    def run_program(model, probe):
        train(model, words * 2, torch.optim.SparseAdam(model.parameters()))
        return model.weight.grad

    recording, gradient = record_program(broker, run_program, lambda: nn.Embedding(5, 2, sparse=True))
    np.testing.assert_array_equal(recording["weight.grad"][-1], gradient.to_dense())


def test_batch_norm_statistics_are_weights_and_a_mask_is_not(broker):
    def build_model():
        model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(inplace=True))
        model.register_buffer("mask", torch.tensor([0, -torch.inf]))
        return model

    images = make_batches(2, (3, 1, 4, 4))

    def run_program(model, probe):
        train(model, images, compute_loss=lambda output: (output + model.mask).softmax(-1).square().sum())
        return model[1].running_var

    recording, variance = record_program(broker, run_program, build_model)
    np.testing.assert_array_equal(recording["1.running_var.update"][-1], variance)
    np.testing.assert_array_equal(recording["1.running_var"][1], recording["1.running_var.update"][0])
    assert [recording.graph.nodes[name].role for name in ("1.running_var", "mask")] == ["weight", "op"]


@pytest.mark.parametrize("variant", [{"foreach": True}, {"fused": True}])
def test_listwise_optimizer_has_separate_nodes_per_weight(broker, variant):
    def run_program(model, probe):
        train(model, BATCHES, torch.optim.Adam(model.parameters(), **variant))
        return model[2].bias

    recording, bias = record_program(broker, run_program, build_perceptron)
    np.testing.assert_array_equal(recording["2.bias.update"][-1], bias.detach())
    nodes = recording.graph.nodes
    write = nodes[nodes["2.bias.update"].inputs[0].removesuffix(":0")]
    assert (write.scope, write.role, write.inputs[0]) == ("2/optimizer/bias", "update", "2.bias:0")


def test_step_skipped_by_loss_scaler_is_a_separate_run(broker):
    def run_program(model, probe):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**126, backoff_factor=2.0**-100)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        for batch in BATCHES[:3]:
            optimizer.zero_grad()
            scaler.scale((model(batch) * 100).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()

    recording, _ = record_program(broker, run_program, build_perceptron)
    assert recording.run_count == 3
    assert recording["0.weight.update"].runs.tolist() == [1, 2]


@pytest.mark.filterwarnings("ignore:.*(multi-threaded|worker processes)")
@pytest.mark.parametrize("workers", [0, 2])
def test_data_loader_batches_are_feeds(broker, workers):
    data = TensorDataset(*make_batches(1, (6, 4)), torch.tensor([0, 1] * 3))

    def run_program(model, probe):
        optimizer, labels = torch.optim.SGD(model.parameters(), lr=0.1), []
        for x, y in DataLoader(data, batch_size=2, shuffle=True, num_workers=workers):
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            labels.append(y.tolist())
        return labels

    recording, labels = record_program(broker, run_program, build_perceptron)
    assert recording.run_count == 3
    assert recording["target"][:].tolist() == labels
    assert [recording.graph.nodes[name].role for name in ("input", "target")] == ["feed", "feed"]


def test_slice_of_a_data_set_is_a_feed(broker):
    data_set = torch.arange(1000.0)
    recording, _ = record_program(broker, lambda _, probe: data_set[10:12].sum())
    assert {name: recording[name][0].tolist() for name in recording.tensors} == {
        "input:0": [10, 11],
        "sum:0": 21,
    }


def test_compiled_code_runs_eagerly_with_a_notice(broker, capsys):
    compilations = []

    def compile_graph(graph, inputs):
        compilations.append(graph)
        return graph

    model = torch.compile(build_perceptron(), backend=compile_graph, fullgraph=True)
    with attach(broker.address, model=model):
        train(model, BATCHES)
    recording = get_last_recording(broker)
    assert compilations == []
    assert capsys.readouterr().err.count("torch.compile runs eagerly") == 1
    assert [notice.code for notice in recording.notices] == ["torch-compile"]
    assert len(recording["1/relu"]) == len(recording["0.weight.grad"]) == 4
    model(BATCHES[0])
    assert len(compilations) == 1


def test_transformer_layer_keeps_its_inference_fast_path(broker):
    def run_program(model, probe):
        losses = train(model, make_batches(2, (2, 5, 4)))
        with torch.no_grad():
            return losses, model.eval()(BATCHES[0][None])

    recording, _ = record_program(
        broker, run_program, lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    )
    assert find_nodes(recording, op="_transformer_encoder_layer_fwd")
    assert list_nonfinite_tensors(recording) == []


class GradientReversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.neg()


def test_custom_functions_in_place_ops_and_second_derivatives_link_to_their_forward_ops(broker):
    def run_program(_, probe):
        x = torch.linspace(1, 2, 4).requires_grad_()
        y = GradientReversal.apply(x).exp().add(1).mul_(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        slope.sin().sum().backward()
        return x.grad

    recording, _ = record_program(broker, run_program)
    nodes = recording.graph.nodes
    assert nodes["backward/neg"].forward == "clone"
    assert recording.graph.stack("backward/neg")[-1].function == "backward"
    assert {"mul_", "exp", "sin", "backward/neg"} <= {node.forward for node in nodes.values()}


def test_mode_dependent_formulas_are_unchanged(broker):
    (matrix,) = make_batches(1, (30, 30))

    def run_program(_, probe):
        x, fill = matrix.clone().requires_grad_(), torch.tensor(0.5, requires_grad=True)
        (x.prod(0).sum() + (x.masked_fill(x > 0, fill) * matrix).sum()).backward()
        return x.grad, fill.grad, torch.linalg.svdvals(matrix), torch.linalg.eigvalsh(matrix)

    recording, _ = record_program(broker, run_program)
    (backward,) = find_nodes(recording, op="ProdBackward1")
    assert (backward.forward, backward.opaque) == ("prod", True)


def test_function_transforms_and_other_modes_work_under_the_probe(broker):
    from torch.utils.flop_counter import FlopCounterMode

    def run_program(model, probe):
        with FlopCounterMode(display=False) as counter:
            train(model, BATCHES[:1])
        return counter.get_total_flops(), torch.vmap(torch.func.grad(lambda x: model(x).sum()))(BATCHES[0])

    recording, (flops, _) = record_program(broker, run_program, build_perceptron)
    assert flops > 0
    assert recording["1/relu"].runs.tolist() == [0, 1]
