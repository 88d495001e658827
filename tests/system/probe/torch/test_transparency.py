"""Programs give the same results, types and warnings under the probe, and the recording runs to its end."""

import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import flex_attention
from torch.utils import swap_tensors

from tests.support.recordings import find_nodes, get_last_recording, get_source_line
from tests.support.torch_programs import build_perceptron, make_batches, record_program, to_bits
from tfdbg_broker.probe.torch import attach
from tfdbg_broker.probe.torch.capture import host_snapshots

(BATCH,) = make_batches(1, (3, 4))


def test_seeded_opinfo_sample_has_no_differences():
    arguments = ["--random-ops", "40", "masked.prod", "cumprod", "ormqr", "linalg.eig", "sgn"]
    result = subprocess.run(
        [sys.executable, "-m", "tests.system.probe.torch.opinfo_sweep", *arguments],
        cwd=Path(__file__).parents[4],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith(" 0 failures\n")


def call_cond(model, x):
    return torch.cond(x.sum() > -99, lambda x: model(x) * 3, lambda x: model(x).sin(), (x,))


def call_while_loop(model, x):
    return while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, model(x).tanh()), (torch.tensor(0), x))[1]


def call_scan(model, x):
    return scan(lambda carry, row: (model(carry + row), model(row).sin()), x[0].clone(), x)[1]


def call_map(model, x):
    return map_rows(lambda row: model(row).sin(), x)


@pytest.mark.parametrize("call", [call_cond, call_while_loop, call_scan, call_map])
def test_control_flow_op_has_captured_weights_as_inputs(broker, call):
    def run_program(model, probe):
        torch.compiler.reset()  # so that the op also compiles under the probe
        output = call(model, BATCH.clone().requires_grad_())
        output.square().sum().backward()
        return output, model(BATCH)

    recording, (output, _) = record_program(broker, run_program, lambda: nn.Linear(4, 4))
    forward, *backward = [node for node in recording.graph.nodes.values() if node.opaque]
    assert forward.op.startswith(call.__name__.removeprefix("call_"))
    assert {"weight:0", "bias:0"} <= set(forward.inputs)
    assert recording.graph.line(forward.name).function == call.__name__
    assert {node.forward for node in backward} == {forward.name}
    assert len(recording["weight.grad"]) == 1
    assert recording.notices == []
    np.testing.assert_allclose(recording["pow"][0], output.detach().square())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_with_a_closure_is_one_opaque_node(broker):
    def run_program(_, probe):
        query, bias = BATCH[None, None], BATCH[:, 0].clone()
        return flex_attention(query, query, query, lambda score, batch, head, row, key: score + bias[key])

    recording, _ = record_program(broker, run_program)
    assert [node.opaque for node in find_nodes(recording, op="flex_attention")] == [True]


@pytest.mark.parametrize("strict", [True, False])
def test_export_is_unchanged_and_unobserved(broker, strict):
    def run_program(model, probe):
        exported = torch.export.export(model, (BATCH,), strict=strict)
        return exported.graph_module.code, model(BATCH)

    recording, _ = record_program(broker, run_program, build_perceptron)
    assert [node.name for node in find_nodes(recording, op="relu")] == ["1/relu"]


def test_swap_tensors_accepts_sparse_tensors_during_and_after_the_block(broker):
    with attach(broker.address) as probe:
        first, second = torch.eye(2).to_sparse(), (torch.eye(2) * 2).to_sparse()
        swap_tensors(first, second)
        first, second = first.neg(), second.abs()
    swap_tensors(first, second)
    assert probe.recorder.closed
    assert second.to_dense().tolist() == get_last_recording(broker)["neg"][0].tolist() == [[-2, 0], [0, -2]]


def differentiate_sgn(model):
    model(BATCH).sgn().sum().backward()


def call_jvp(model):
    return torch.func.jvp(lambda x: model(x) * BATCH[:, :2], (BATCH,), (BATCH,))


def call_forward_ad(model):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(BATCH, BATCH)) * BATCH[:, :2]))


def call_functionalize(model):
    return torch.func.functionalize(lambda x: model(x.clone().add_(1)).mul_(2))(BATCH)


@pytest.mark.parametrize("call", [differentiate_sgn, call_jvp, call_forward_ad, call_functionalize])
def test_recording_continues_after_a_tensor_without_storage(broker, call):
    recording, _ = record_program(
        broker, lambda model, probe: (call(model), torch.full((1,), 7)), build_perceptron
    )
    assert recording["full"][0].tolist() == [7]
    assert len(recording["1/relu"]) == 1
    assert recording.notices == []


def test_failed_read_is_a_gap_and_recording_continues(broker, monkeypatch):
    def raise_out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(host_snapshots, "view_host_storage", raise_out_of_memory)
    recording, _ = record_program(broker, lambda _, probe: torch.ones(10_000).sum())
    assert [notice.code for notice in recording.notices] == ["tensor-not-observed"]
    assert recording["ones"].entry(0).state == "not_kept"
    assert recording["ones"].health["nan"].tolist() != [0]
    assert recording["sum"][0] == 10_000


@pytest.mark.parametrize("recording_ended", [False, True])
def test_masked_prod_is_bitwise_equal_even_after_the_recording_ends(broker, recording_ended):
    (matrix,) = make_batches(1, (20, 20))

    def compute_gradient_bits():
        x = matrix.clone().requires_grad_()
        products = torch.masked.prod(x, 1, mask=matrix > -1)
        return to_bits([products, torch.autograd.grad(products.sum(), x)])

    expected = compute_gradient_bits()
    with attach(broker.address) as probe:
        if recording_ended:
            probe.recorder.close()
        assert compute_gradient_bits() == expected


def test_op_warning_has_the_program_line_and_respects_filters(broker):
    def run_program(_, probe):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.filterwarnings("default", module=__name__)
            for _ in range(2):
                torch.ones(1).std()
                torch.ones(1).var()
        return [(warning.filename, warning.lineno) for warning in caught]

    recording, locations = record_program(broker, run_program)
    assert [file for file, _ in locations] == [__file__] * 2
    assert get_source_line(recording, "std") == "torch.ones(1).std()"


def test_traceback_has_the_program_line_once(broker):
    with attach(broker.address), pytest.raises(RuntimeError) as raised:
        torch.ones(2) + torch.ones(3)
    assert [frame.filename for frame in traceback.extract_tb(raised.tb)].count(__file__) == 1


class WarningModule(nn.Identity):
    def forward(self, x):
        for stacklevel in range(1, 8):
            warnings.warn("from forward", stacklevel=stacklevel)
        return x + 1


def test_python_warning_stacklevel_skips_the_module_call_hook(broker):
    def run_program(model, probe):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model(BATCH)
        return [(warning.filename, warning.lineno) for warning in caught]

    _, locations = record_program(broker, run_program, lambda: nn.Sequential(WarningModule()))
    assert locations[0][0] == locations[-1][0] == __file__
