"""Recording with the stock wrapper, compared with a discarding server and with TensorFlow's dump wrapper.

Arguments select workloads. The alternatives run in rotation, and each figure is the median of their rounds.
"""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time

os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": ""}

import psutil
import tensorflow.compat.v1 as tf
from tensorflow.python.debug.wrappers import dumping_wrapper, framework, grpc_wrapper

from tests.benchmarks._measure import ROUNDS, ResultTable, compare_timers, start_temporary_broker
from tests.support import workloads
from tfdbg_broker.cli.process.service_runner import ENVIRONMENT
from tfdbg_broker.store import open_store

RUNS_PER_ROUND = {
    "small": 60,
    "large": 8,
    "changing_shapes": 60,
    "rnn": 15,
    "transformer": 15,
    "huge_tensor": 2,
    "tiny_tensors": 1,
}
DUMP_WRAPPER, DISCARDING_SERVER = "dump wrapper", "discarding server"


def build_unoptimized_config():
    config = tf.ConfigProto()
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


class SessionWorkload:
    def __init__(self, name):
        self._wrappers = []  # a garbage-collected wrapper closes the session
        with tf.Graph().as_default():
            self.fetches, self.feeds = workloads.WORKLOADS[name]()
            self.session = tf.Session(config=build_unoptimized_config() if name == "tiny_tensors" else None)
            self.session.run(tf.global_variables_initializer())

    def run_steps(self, session, run_count):
        self._wrappers.append(session)
        for run in range(run_count):
            result = session.run(self.fetches, self.feeds(run))
            assert not isinstance(result, Exception), result

    def build_timer(self, session, wait_until_stored=lambda run_count: None):
        def time_runs(run_count):
            started = time.perf_counter()
            self.run_steps(session, run_count)
            wait_until_stored(run_count)
            return (time.perf_counter() - started) / run_count

        return time_runs

    def build_grpc_timer(self, address, wait_until_stored=lambda run_count: None):
        return self.build_timer(
            grpc_wrapper.TensorBoardDebugWrapperSession(self.session, address), wait_until_stored
        )

    def build_broker_timer(self, broker):
        """Return a timer for runs through `broker`, which includes the time until they are stored."""
        store, total = open_store(broker.store), 0

        def wait_until_stored(run_count):
            nonlocal total
            total += run_count
            while not any(
                recording.run_count == total and recording.run(-1).ended for recording in store.recordings
            ):
                time.sleep(0.002)

        return self.build_grpc_timer(broker.address, wait_until_stored)

    def build_dump_timer(self, directory):
        def watch_every_value(fetches, feeds):
            return framework.WatchOptions(debug_ops=["DebugIdentity"])

        def time_runs(run_count):
            session = dumping_wrapper.DumpingDebugWrapperSession(
                self.session, str(directory), watch_every_value
            )
            seconds = self.build_timer(session)(run_count)
            shutil.rmtree(directory)
            return seconds

        return time_runs


@contextlib.contextmanager
def start_discarding_server():
    command = [sys.executable, "-m", "tests.benchmarks._discarding_server"]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, env=os.environ | ENVIRONMENT
    ) as server:
        yield dict(zip(("closed", "streamed", "lock-step"), server.stdout.readline().split(), strict=True))


def measure_megabytes(broker):
    """Return the memory of the five processes of `broker`, with shared pages counted once."""
    return (
        sum(psutil.Process(pid).memory_full_info().pss for pid in [broker.process.pid, *broker.pids.values()])
        / 1e6
    )


def benchmark_every_value(table, name, workload):
    with start_temporary_broker("--record") as broker, start_discarding_server() as addresses:
        timers = {
            "broker": workload.build_broker_timer(broker),
            DISCARDING_SERVER: workload.build_grpc_timer(addresses["streamed"]),
        }
        timers[DUMP_WRAPPER] = workload.build_dump_timer(broker.store.with_name("dump"))
        times = compare_timers(timers, RUNS_PER_ROUND[name], ROUNDS if RUNS_PER_ROUND[name] > 2 else 3)
    for baseline in (DUMP_WRAPPER, DISCARDING_SERVER):
        table.add_comparison(f"{name}, every value", times["broker"], baseline, times[baseline])


def benchmark_lock_step_and_idle(table, workload):
    cases = [
        ("a condition on every tensor", ["--break-on", "max>1e30"], "lock-step"),
        ("nothing watched", ["--record", "^nothing$"], "closed"),
    ]
    for description, options, mode in cases:
        with start_temporary_broker(*options) as broker, start_discarding_server() as addresses:
            times = compare_timers(
                {
                    "broker": workload.build_broker_timer(broker),
                    DISCARDING_SERVER: workload.build_grpc_timer(addresses[mode]),
                },
                60,
            )
        table.add_comparison(
            f"small, {description}", times["broker"], DISCARDING_SERVER, times[DISCARDING_SERVER]
        )


def benchmark_stepping(table, workload):
    with start_temporary_broker() as broker:
        session = grpc_wrapper.TensorBoardDebugWrapperSession(workload.session, broker.address)
        client = threading.Thread(target=workload.run_steps, args=(session, 5))
        client.start()
        debugger, times = broker.connect(), []
        stop = debugger.wait(60)
        for _ in range(500):
            started = time.perf_counter()
            stop.step()
            stop = debugger.wait(60)
            times.append(time.perf_counter() - started)
        debugger.detach()
        client.join()
    table.add_time("small, step to the next stop through `connect`", statistics.median(times))


def benchmark_startup(table):
    ready, idle, stopped = [], [], []
    for _ in range(3):
        started = time.perf_counter()
        with start_temporary_broker() as broker:
            ready.append(time.perf_counter() - started)
            idle.append(measure_megabytes(broker))
            started = time.perf_counter()
        stopped.append(time.perf_counter() - started)
    table.add_time("`up` is ready", statistics.median(ready))
    table.add_time("`up` stops", statistics.median(stopped))
    table.add_row("memory when idle", f"{max(idle):.0f} MB")


def benchmark_memory(table, workload):
    with start_temporary_broker("--record") as broker:
        timer, peak = workload.build_broker_timer(broker), 0
        for round_number in range(1, 11):
            worker = threading.Thread(target=timer, args=(10,))
            worker.start()
            while worker.is_alive():
                peak = max(peak, measure_megabytes(broker))
                worker.join(0.2)
            if round_number in (1, 10):
                description = f"large, peak memory over {round_number * 10} runs"
                table.add_row(description, f"{peak:.0f} MB")


def benchmark_first_run(table, workload):
    with start_temporary_broker("--record") as broker:
        store = open_store(broker.store)
        workload.run_steps(grpc_wrapper.TensorBoardDebugWrapperSession(workload.session, broker.address), 1)
        ended = time.perf_counter()
        while not any(recording.run_count and recording.run(0).ended for recording in store.recordings):
            time.sleep(0.01)
        description = f"{len(store.recordings[0].tensors):,} watches, first run stored after its end"
        table.add_time(description, time.perf_counter() - ended)


def main(names):
    tf.disable_eager_execution()
    tf.logging.set_verbosity(tf.logging.ERROR)
    table = ResultTable("Recording with the stock wrapper, for each run")
    for name in names:
        workload = SessionWorkload(name)
        benchmark_every_value(table, name, workload)
        if name == "small":
            benchmark_lock_step_and_idle(table, workload)
            benchmark_stepping(table, workload)
            benchmark_startup(table)
        elif name == "large":
            benchmark_memory(table, workload)
        elif name == "tiny_tensors":
            benchmark_first_run(table, workload)


if __name__ == "__main__":
    main(sys.argv[1:] or RUNS_PER_ROUND)
