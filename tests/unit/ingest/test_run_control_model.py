"""Run control under any interleaving of ops, messages and the user's commands."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.unit.ingest.client_model import SimulatedStockClient, get_expected_value
from tfdbg_broker.control.commands import apply_command
from tfdbg_broker.proto import control
from tfdbg_broker.proto.control import Rule, Selector

RUN_COUNT = 4


@st.composite
def generate_clients(draw, thread_counts=(1, 2, 8)):
    op_count = draw(st.integers(1, 6))
    inputs = [draw(st.sets(st.integers(0, op - 1), max_size=2)) if op else set() for op in range(op_count)]
    return SimulatedStockClient(inputs, draw(st.sampled_from(thread_counts)), draw(st.booleans()), RUN_COUNT)


def execute_command(model, command):
    model.registry.set_policy(apply_command(model.registry.policy, command))
    return model.registry.execute_command(command)


def build_rule_command(op, keep=None, pause=None):
    return control.AddRulesCommand((Rule(Selector("tensor", (f"n{op}:0",)), keep, pause),))


def run_to_completion(model, rng, send_random_command, build_resume_command):
    """Run `model` to its end in the order that `rng` chooses, checking each stop, and return the stops."""
    stops = []
    while not model.is_finished:
        actions, stop = model.get_enabled_actions(), model.client.stop
        if stop and (not actions or rng.random() < 0.2):
            if not stops or stops[-1].id != stop.id:
                stops.append(stop)
            assert_stop_is_valid(model, stop, is_quiescent=not actions)
            assert execute_command(model, build_resume_command(stop)).refusal is None
            if not model.client.stop_controller.detached:
                assert model.registry.execute_command(control.StepCommand(stop.id)).refusal == "stale"
        else:
            assert actions, "the client hangs"
            rng.choice(actions)()
        if rng.random() < 0.15:
            send_random_command()
    return stops


def assert_stop_is_valid(model, stop, is_quiescent):
    assert (stop.run, model.stage != "between") == (model.run, True), "the run of a stop has not ended"
    if stop.tensor is None:
        assert model.stage == "announcing"
        return
    op = int(stop.tensor[1:-2])
    assert stop.row < model.sink.stored_count, "a stop is announced after its value can be read"
    entry = model.sink.entries[stop.row]
    assert (entry.tensor, entry.data.cast("f")[0]) == (stop.tensor, get_expected_value(stop.run, op))
    if model.thread_count == 1:
        assert (stop.caveat, model.phases[op] != "done") == (None, True)
    elif is_quiescent and model.phases[op] == "done":
        assert any(phase == "waiting" for phase in model.phases.values()), "some op blocks the run"


@settings(max_examples=400)
@given(generate_clients(), st.integers(0, 2**32))
def test_random_commands_cause_no_hang_or_surplus_reply(model, seed):
    rng, ops = random.Random(seed), range(len(model.inputs))

    def send_random_command():
        op, condition = rng.choice(ops), f"max>{rng.randrange(RUN_COUNT) * 10}"
        commands = [
            build_rule_command(op, "values"),
            build_rule_command(op, "health"),
            build_rule_command(op, pause=True),
            build_rule_command(op, "nothing", False),
        ]
        commands += [control.AddConditionCommand(condition), control.RemoveConditionCommand(condition)]
        execute_command(model, rng.choice([*commands, control.PauseCommand(), control.DetachCommand()]))

    def build_resume_command(stop):
        resume, target = control.ResumeCommand(stop.id), Selector("tensor", (f"n{rng.choice(ops)}",))
        options = [{}, {"runs": 1}, {"until": ("max>12",)}, {"to": target}, {"breakpoints": False}]
        return rng.choice([control.StepCommand(stop.id), replace(resume, **rng.choice(options))])

    stops = run_to_completion(model, rng, send_random_command, build_resume_command)
    assert len({(stop.run, stop.tensor) for stop in stops}) == len(stops)


@settings(max_examples=400)
@given(generate_clients(), st.integers(0, 2**32))
def test_breakpoint_stops_once_per_run_despite_policy_changes(model, seed):
    rng, ops = random.Random(seed), list(range(len(model.inputs)))
    breakpoint_ops = rng.sample(ops, rng.randint(1, len(ops)))
    watched_op = rng.choice(ops)
    for op in breakpoint_ops:
        execute_command(model, build_rule_command(op, pause=True))
    execute_command(model, build_rule_command(watched_op, "values"))

    def send_random_command():
        if (op := rng.choice(ops)) not in (*breakpoint_ops, watched_op):
            execute_command(
                model,
                rng.choice(
                    [
                        build_rule_command(op, "values"),
                        build_rule_command(op, pause=True),
                        build_rule_command(op, "nothing", False),
                    ]
                ),
            )

    stops = run_to_completion(
        model,
        rng,
        send_random_command,
        lambda stop: rng.choice([control.StepCommand, control.ResumeCommand])(stop.id),
    )
    for op in breakpoint_ops:
        assert [stop.run for stop in stops if stop.tensor == f"n{op}:0"] == list(range(RUN_COUNT))
    assert [entry.run for entry in model.sink.entries if entry.tensor == f"n{watched_op}:0"] == list(
        range(RUN_COUNT)
    )


@given(generate_clients(), st.integers(0, 2**32), st.integers(0, RUN_COUNT * 10))
def test_condition_stops_exactly_at_matching_tensors(model, seed, bound):
    execute_command(model, control.AddConditionCommand(f"max>{bound}"))
    stops = run_to_completion(
        model, random.Random(seed), lambda: None, lambda stop: control.ResumeCommand(stop.id)
    )
    all_entries = [(run, op) for run in range(RUN_COUNT) for op in range(len(model.inputs))]
    expected = [(run, f"n{op}:0") for run, op in all_entries if get_expected_value(run, op) > bound]
    assert sorted((stop.run, stop.tensor) for stop in stops if stop.reason == "condition") == expected
