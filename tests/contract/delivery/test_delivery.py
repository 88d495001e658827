"""Delivery from a probe to the store, under seeded message loss, disconnections and restarts."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.contract.delivery.delivery_model import RUN_COUNT, DeliveryModel
from tfdbg_broker import health
from tfdbg_broker.analysis.checks import CHECKS
from tfdbg_broker.health import conditions
from tfdbg_broker.proto.control import Policy, Rule, Selector
from tfdbg_broker.store import open_store
from tfdbg_broker.store.writer.store_setup import create_store

CHECK_NAME = "third_run"
POLICIES = {
    "health": Policy((Rule(Selector("pattern", ("",)), "health"),), pause_at_start=False),
    "breakpoint": Policy((Rule(Selector("tensor", ("t0",)), pause=True),), pause_at_start=False),
    "check": Policy(conditions=(CHECK_NAME,), pause_at_start=False),
}
SEED_COUNT = 12
MAX_FAULTY_STEPS = 400
MAX_RECOVERY_STEPS = 2000  # the run without faults takes about 200


def run_in_new_loop(coroutine):
    """Run `coroutine` on its own thread, since Playwright may hold an event loop on the main thread."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(asyncio.run, coroutine).result()


def is_third_run(recording, run):
    """Return whether `run` is every third one, by reading its last entry, which has to be stored."""
    return recording.value(int(recording.get_run_rows(run)[-1]))[0] % 6 == 5


@pytest.fixture(autouse=True)
def registered_check(monkeypatch):
    """Add a second run-level check, by its name and its registry entry."""
    monkeypatch.setattr(conditions, "RUN_CHECK_NAMES", (*conditions.RUN_CHECK_NAMES, CHECK_NAME))
    monkeypatch.setitem(CHECKS, CHECK_NAME, is_third_run)
    monkeypatch.setattr(health, "load_kernels", lambda: None)
    yield
    conditions.parse_condition.cache_clear()


def run_step(model):
    actions = model.get_enabled_actions()
    is_timer_due = not actions or model.rng.random() < 0.05
    (model.fire_timers if is_timer_due else model.rng.choice(actions))()


async def inject_fault(model):
    weights = {
        model.lose_message: 8,
        model.cut_connection: 2,
        model.abandon_pause: 2,
        model.toggle_store_stall: 2,
        model.expire_idle_sessions: 2,
        model.restart_history: 2,
        lambda: model.restart_history(is_killed=False): 1,
        model.restart_ingest: 1,
    }
    [fault] = model.rng.choices(list(weights), list(weights.values()))
    if asyncio.iscoroutine(result := fault()):
        await result


async def run_model(model, fault_rate):
    """Run `model` with faults at `fault_rate` per step, and then without, until the probe has exited."""
    model.restart_history()
    await model.restart_ingest()
    try:
        for _ in range(MAX_FAULTY_STEPS):
            if model.is_finished:
                break
            if model.rng.random() < fault_rate:
                await inject_fault(model)
            run_step(model)
        model.registry.set_store_stalled(False)
        for _ in range(MAX_RECOVERY_STEPS):
            if model.is_finished:
                break
            run_step(model)
        assert model.is_finished, "the probe is blocked, although no further fault occurred"
        model.cut_connection()
        while model.dead_calls:
            model.close_dead_stream()
        model.expire_idle_sessions()
        model.history.flush_all_segments()
        for _ in range(MAX_RECOVERY_STEPS):
            if not model.history.backlog_bytes:
                break
            run_step(model)
        assert not model.history.backlog_bytes, "ingest has segments that history never acknowledges"
        assert not model.history.write_errors
    finally:
        model.stop_history(is_killed=False)


def simulate_delivery(directory, policy_name, seed, fault_rate):
    model = DeliveryModel(create_store(directory / "store"), POLICIES[policy_name], random.Random(seed))
    run_in_new_loop(run_model(model, fault_rate))
    return model


@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.parametrize("policy_name", POLICIES)
def test_each_batch_is_stored_once_in_order_or_reported_as_missed(tmp_path, policy_name, seed):
    model = simulate_delivery(tmp_path, policy_name, seed, fault_rate=0.12)

    [recording] = open_store(model.path).recordings
    values = [recording.value(row) for row in range(recording.rows)]
    assert [(value.min(), value.max()) for value in values] == [(n, n) for n in model.accepted_values]
    assert sorted(model.accepted_values + model.missed_values) == list(range(2 * RUN_COUNT))
    if policy_name != "health":
        assert not model.missed_values, "a policy that requests a stop is lossless"
    probe_runs = [value // 2 for value in model.accepted_values]
    run_numbers = {run: index for index, run in enumerate(dict.fromkeys(probe_runs))}
    stored_runs = [entry.run for entry in recording.entries(range(recording.rows))]
    assert stored_runs == [run_numbers[run] for run in probe_runs]
    assert {notice.code for notice in recording.notices} <= {"runs-missed"}
    assert not recording.has_writer()
    if 2 * RUN_COUNT - 1 in model.accepted_values and recording.runs.complete[-1]:
        assert recording.status == "finished"

    # Whenever the broker released the probe from a pause request that is a stop, the user saw that stop.
    if policy_name == "check":
        expected_runs = {value // 2 for value in model.released_values if value % 6 == 5}
        assert expected_runs <= {stop.run for stop, _ in model.stops} <= set(range(2, RUN_COUNT, 3))
    else:
        assert set(model.released_values) <= {value for _, value in model.stops}


@pytest.mark.parametrize(
    ("policy_name", "expected_stops"),
    [
        ("health", []),
        ("breakpoint", [(run, None) for run in range(RUN_COUNT)]),
        ("check", [(run, CHECK_NAME) for run in range(2, RUN_COUNT, 3)]),
    ],
)
def test_every_expected_stop_occurs_without_faults(tmp_path, policy_name, expected_stops):
    for seed in range(3):
        model = simulate_delivery(tmp_path / str(seed), policy_name, seed, fault_rate=0)
        assert [(stop.run, stop.condition) for stop, _ in model.stops] == expected_stops
        assert model.accepted_values == list(range(2 * RUN_COUNT))
