"""A PyTorch step under the probe, compared with `detect_anomaly` and TorchLens.

Arguments select workloads. It runs on the GPU if there is one.
"""

import sys
import warnings

import torch
from torch import nn

from tests.benchmarks._measure import (
    ResultTable,
    compare_timers,
    measure_step_seconds,
    start_temporary_broker,
)
from tfdbg_broker.probe.torch import attach

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build_small():
    layers = [layer for _ in range(16) for layer in (nn.Linear(32, 32), nn.ReLU())]
    return nn.Sequential(*layers), torch.randn(16, 32)


def build_large():
    layers = [layer for width in (3, 16, 16) for layer in (nn.Conv2d(width, 16, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*layers), torch.randn(32, 3, 64, 64)


def build_transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(8, 128, 128)


# Each workload's builder, and its steps per round.
WORKLOADS = {"small": (build_small, 200), "large": (build_large, 10), "transformer": (build_transformer, 10)}


def build_on_device(build):
    return [item.to(DEVICE) for item in build()]


def build_probe_timer(broker, model, run_step):
    def time_steps(step_count):
        with attach(broker.address, model=model) as probe:

            def run_marked_step():
                with probe.run():
                    run_step()

            measure_step_seconds(run_marked_step, 3, probe.recorder.drain)
            return measure_step_seconds(run_marked_step, step_count, probe.recorder.drain)

    return time_steps


def benchmark_health(table, name):
    build, step_count = WORKLOADS[name]
    model, x = build_on_device(build)

    def run_step():
        model.zero_grad()
        model(x).square().mean().backward()

    def time_anomaly_detection(step_count):
        with torch.autograd.detect_anomaly():
            return measure_step_seconds(run_step, step_count)

    with start_temporary_broker("--health") as broker:
        times = compare_timers(
            {"probe": build_probe_timer(broker, model, run_step), "baseline": time_anomaly_detection},
            step_count,
        )
    description = f"{name}, health of every op, forward and backward"
    table.add_comparison(description, times["probe"], "`detect_anomaly`", times["baseline"])


def benchmark_values(table, name):
    import torchlens

    build, step_count = WORKLOADS[name]
    (model, x), (torchlens_model, _) = build_on_device(build), build_on_device(build)

    def time_torchlens(step_count):
        return measure_step_seconds(lambda: torchlens.trace(torchlens_model, x), min(step_count, 10))

    with start_temporary_broker("--record") as broker:
        times = compare_timers(
            {"probe": build_probe_timer(broker, model, lambda: model(x)), "baseline": time_torchlens},
            step_count,
        )

    table.add_comparison(
        f"{name}, every value of a forward pass", times["probe"], "TorchLens", times["baseline"]
    )


def main(names):
    warnings.simplefilter("ignore")
    table = ResultTable(f"PyTorch {torch.__version__} on {DEVICE}: the whole step")
    # TorchLens leaves its wrappers on PyTorch's functions, so it comes last.
    for benchmark in (benchmark_health, benchmark_values):
        for name in names:
            benchmark(table, name)


if __name__ == "__main__":
    main(sys.argv[1:] or WORKLOADS)
