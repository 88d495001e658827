"""The object that `attach` returns. Each framework's adapter subclasses it to add its hooks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ContextDecorator, contextmanager
from types import TracebackType
from typing import Any, Self

from tfdbg_broker.errors import UserError
from tfdbg_broker.probe.core import exceptions
from tfdbg_broker.probe.core.graph import scopes
from tfdbg_broker.probe.core.graph.call_stacks import capture_stack
from tfdbg_broker.probe.core.recorder import Recorder
from tfdbg_broker.probe.core.scalars import require_scalar

# An endless run would keep generating names, and its memory would grow without bound.
MAX_UNMARKED_RUN_OPS = 50_000


class ScopeContext(ContextDecorator):
    """A context manager and decorator that nests the scope `name` in the current one."""

    def __init__(self, name: str) -> None:
        self._name = scopes.normalize_name(name)

    def __enter__(self) -> None:
        scopes.push(scopes.join(scopes.get_current(), self._name))

    def __exit__(self, *exception: object) -> None:
        scopes.pop()


class Probe(ABC):
    """A context manager during which the hooks are installed and a recording is open."""

    def __init__(self, connect: Callable[[], Recorder]) -> None:
        """Store `connect`, which creates a recorder each time the probe is entered."""
        self._connect = connect
        self._recorder: Recorder | None = None
        self._hooks: AbstractContextManager[object] | None = None
        self._has_marked_runs = False  # the program has called `run`
        self._run_depth = 0

    @abstractmethod
    def install_hooks(self) -> AbstractContextManager[object]:
        """Return a context that observes the framework's ops while it is entered."""

    @abstractmethod
    def reset_run_state(self) -> None:
        """Deliver buffered samples and clear per-run state. It is called just before each run is sent."""

    def convert_report_value(self, value: Any) -> Any:
        """Return the reported `value` in a form that NumPy accepts. An override also marks it as a result."""
        return value

    def is_failure(self, error: BaseException) -> bool:
        """Return whether `error` is stored. An adapter excludes its framework's end-of-data exceptions."""
        return exceptions.is_failure(error)

    @property
    def recorder(self) -> Recorder:
        """The recorder of the current or latest `with` block."""
        if self._recorder is None:
            raise UserError("a probe works inside its block: write `with attach(...) as probe:`")
        return self._recorder

    @property
    def between_runs(self) -> bool:
        """Whether the program marks its runs and is outside one, where its ops are not observed."""
        return self._has_marked_runs and not self._run_depth

    def __enter__(self) -> Self:
        if self._hooks:
            raise UserError("this probe is attached already")
        self._recorder, self._has_marked_runs = self._connect(), False
        self._recorder.track_caught_errors(self.is_failure)
        try:
            hooks = self.install_hooks()
            hooks.__enter__()
        except BaseException:
            self._recorder.close()
            raise
        self._hooks = hooks
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        error_traceback: TracebackType | None,
    ) -> None:
        hooks, self._hooks = self._hooks, None
        try:
            if hooks:
                hooks.__exit__(None, None, None)
            if error is not None and self.is_failure(error):
                self.recorder.record_exception(error)
                self._end_run(complete=False)
            elif error is None or isinstance(error, Exception | SystemExit):  # anything but an interrupt
                self._end_run()
        finally:
            self.recorder.close()

    def run(self, phase: str = "") -> AbstractContextManager[None]:
        """Mark one run of `phase`, such as a training step. The first one includes all earlier ops."""
        return self._mark_run(phase)

    @contextmanager
    def _mark_run(self, phase: str) -> Iterator[None]:
        recorder = self.recorder
        if not self._run_depth:
            recorder.mark_run(capture_stack(3), str(phase))
        self._has_marked_runs = True
        self._run_depth += 1
        complete = False
        try:
            yield
            if self._run_depth == 1:
                recorder.begin_run()  # a run without ops is recorded too
            complete = True
        except (Exception, SystemExit) as error:
            complete = not self.is_failure(error)
            # An exception that leaves only an inner block may still be caught inside the run.
            if self._run_depth == 1 and not complete:
                recorder.begin_run()
                recorder.record_exception(error)
            raise
        finally:
            self._run_depth -= 1
            if not self._run_depth:
                self._end_run(complete)

    def scope(self, name: str) -> ScopeContext:
        """Return a context manager and decorator whose ops the graph groups under `name`."""
        return ScopeContext(name)

    def report(self, **values: Any) -> None:
        """Attach the scalar `values` to the current scope, for this run or, between runs, the last."""
        recorder = self.recorder
        scalars = {
            name: require_scalar(name, self.convert_report_value(value)) for name, value in values.items()
        }
        if self._run_depth or recorder.run < 0:
            recorder.begin_run()
        recorder.add_report(scopes.get_current(), scalars)

    def end_optimizer_step(self) -> None:
        """End the run unless the program marks its runs. An adapter calls it after each optimizer step."""
        if not self._has_marked_runs:
            self._end_run()

    def enforce_run_limit(self) -> None:
        """End an unmarked run that has MAX_UNMARKED_RUN_OPS ops. An adapter calls it before each op."""
        if not self._has_marked_runs and self.recorder.op_count >= MAX_UNMARKED_RUN_OPS:
            self.recorder.add_notice(
                "long-run",
                f"No optimizer step occurred in {MAX_UNMARKED_RUN_OPS:,} ops, so runs are split at that "
                "length. Mark each step with `with probe.run():`.",
                echo=True,
            )
            self._end_run()

    def _end_run(self, complete: bool = True) -> None:
        with self.recorder.contain_errors():
            self.reset_run_state()
            self.recorder.end_run(complete)
