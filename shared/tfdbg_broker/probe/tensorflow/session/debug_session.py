"""A drop-in replacement for TensorFlow's debug wrapper of `tf.compat.v1.Session`."""

import contextlib
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client import session as sessions
from tensorflow.python.framework import errors, stack
from tensorflow.python.util import nest

from tfdbg_broker.errors import UserError
from tfdbg_broker.probe.core import DEFAULT_ADDRESS, Endpoint, Recorder, Tls
from tfdbg_broker.probe.tensorflow import failures
from tfdbg_broker.probe.tensorflow.session.event_server import LocalEventServer, SessionExecutor

_MAX_CACHED_EXECUTORS = 1024
_LOCK_TIMEOUT_SECONDS = 2.0
_OVERLAP_NOTICE = (
    "some runs were not recorded, because a run on another thread was blocked, perhaps waiting for them. "
    "To choose the threads that are debugged, use thread_name_filter."
)


class DebugSession(sessions.SessionInterface):  # type: ignore[misc]
    """Wraps a session: `sess = DebugSession(sess, "localhost:6064")`. Each `run` call is one recorded run."""

    def __init__(
        self,
        sess: Any = None,
        grpc_debug_server_addresses: str | int | Sequence[str] = DEFAULT_ADDRESS,
        thread_name_filter: str | None = None,
        send_traceback_and_source_code: bool = True,
        *,
        address: str | int | None = None,
        label: str = "",
        token: str | None = None,
        tls: Tls = None,
    ) -> None:
        """Wrap `sess`, or create a session without graph optimization if it is None.

        The broker is at `address`, or else at `grpc_debug_server_addresses`. Only threads whose name matches
        `thread_name_filter` are observed. If `send_traceback_and_source_code` is false, no stacks or source
        files are recorded. `label` names the recording. `token` and `tls` authenticate and encrypt the
        connection.
        """
        if isinstance(sess, str):
            sess, address = None, sess
        endpoint = Endpoint.parse(address or _get_single_address(grpc_debug_server_addresses), token, tls)
        if sess is not None and not (hasattr(sess, "run") and hasattr(sess, "graph")):
            raise UserError(f"DebugSession wraps a tf.compat.v1.Session, but got {type(sess).__name__}")
        if getattr(sess, "sess_str", b""):
            raise UserError(
                "DebugSession debugs a session of this process; for a cluster's, use TensorFlow's own "
                "TensorBoardDebugWrapperSession with the same address"
            )
        try:
            self._thread_filter = re.compile(thread_name_filter or "")
        except re.error as error:
            raise UserError(
                f"thread_name_filter={thread_name_filter!r} is not a regular expression ({error})"
            ) from None
        self._session = sess if sess is not None else sessions.Session(config=_build_unoptimized_config())
        self._recorder = Recorder(endpoint, "tensorflow", label)
        self._server = LocalEventServer(
            self._recorder, self._session.graph if send_traceback_and_source_code else None
        )
        self._recorder.close_on_collection(self)
        weakref.finalize(self, self._server.close)
        self._options = config_pb2.RunOptions()
        # TensorFlow ignores the wildcard unless some node is named too, which need not exist.
        for node, slot in (("*", -1), ("tfdbg_broker/none", 0)):
            self._options.debug_options.debug_tensor_watch_opts.add(
                node_name=node,
                output_slot=slot,
                debug_ops=["DebugIdentity(gated_grpc=true)"],
                debug_urls=[self._server.url],
            )
        self._run_lock = threading.Lock()
        self._is_stalled = False  # the run that holds the lock is blocked, and not by a pause
        # By the ids of the fetches and feeds. Each value references them, so that the ids stay valid.
        self._executors: dict[tuple[object, ...], tuple[SessionExecutor, list[Any]]] = {}
        self._exit_stack = contextlib.ExitStack()

    @property
    def graph(self) -> Any:
        """The graph of the wrapped session."""
        return self._session.graph

    @property
    def sess_str(self) -> Any:
        """The target of the wrapped session."""
        return self._session.sess_str

    @property
    def session(self) -> Any:
        """The wrapped session."""
        return self._session

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_session"), name)

    def run(self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
        """Evaluate `fetches` with `feed_dict`, and record the run.

        `options` and `run_metadata` are as for `Session.run`.
        """

        def run_session(options: Any) -> Any:
            return self._session.run(fetches, feed_dict, options, run_metadata)

        if not self._acquire_run_lock():
            return run_session(options)
        complete = False
        try:
            results = self._run_observed(
                run_session, [*nest.flatten(fetches), None, *(feed_dict or ())], options
            )
            complete = True
            return results
        except Exception as error:
            complete = failures.is_end_of_data(error)
            with self._recorder.contain_errors():
                if isinstance(error, errors.OpError):
                    self._server.add_failed_op(error)
                if self._recorder.in_run and not complete:
                    self._recorder.record_exception(error)
            raise
        finally:
            try:
                with self._recorder.contain_errors():
                    self._server.reset_run_state()
                    self._recorder.end_run(complete)
            finally:
                self._is_stalled = False
                self._run_lock.release()

    def make_callable(
        self, fetches: Any, feed_list: Any = None, accept_options: bool = False
    ) -> Callable[..., Any]:
        """Return a function that records a run of `fetches`, with its arguments fed to `feed_list`."""
        feeds = list(feed_list or ())
        return lambda *values, **keywords: self.run(
            fetches, dict(zip(feeds, values, strict=True)), **keywords
        )

    def _make_callable_from_options(self, callable_options: Any) -> Any:
        """Return a callable for `callable_options`. Keras 2 runs a graph-mode model through this method."""
        if callable_options.tensor_connection:
            text = "a model that is fed symbolic tensors is not observed; feed it arrays"
            self._recorder.add_notice("connected-callable", text, echo=True)
            return self._session._make_callable_from_options(callable_options)
        run = self.make_callable(
            [list(callable_options.fetch), list(callable_options.target)], callable_options.feed
        )
        return lambda *values, **keywords: run(*values, options=callable_options.run_options, **keywords)[0]

    def partial_run_setup(self, fetches: Any, feeds: Any = None) -> Any:
        """Set up a partial run of `fetches` and `feeds`, with a notice that it is not observed."""
        self._recorder.add_notice("partial-run", "TensorFlow has no way to observe a partial_run.", echo=True)
        return self._session.partial_run_setup(fetches, feeds)

    def partial_run(self, handle: Any, fetches: Any, feed_dict: Any = None) -> Any:
        """Continue the partial run `handle` to evaluate `fetches` with `feed_dict`, without observing it."""
        return self._session.partial_run(handle, fetches, feed_dict)

    def as_default(self) -> Any:
        """Return a context in which this is the default session."""
        return stack.default_session(self)

    def close(self) -> None:
        """End the recording, and close the wrapped session."""
        try:
            self._recorder.close()
        finally:
            self._session.close()
            self._server.close()

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(self.graph.as_default())
        self._exit_stack.enter_context(self.as_default())
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and not failures.is_end_of_data(error):
            self._recorder.record_exception(error)
        self._exit_stack.close()
        self.close()

    def _acquire_run_lock(self) -> bool:
        """Acquire the run lock and return True, or return False if this run is not to be observed.

        The lock serializes the runs of all threads, unless that would deadlock, as it can with a queue.
        """
        recorder, thread = self._recorder, threading.current_thread()
        if (
            recorder.closed
            or thread.name.startswith("QueueRunnerThread")
            or not self._thread_filter.match(thread.name)
        ):
            return False
        progress = None
        while not self._run_lock.acquire(timeout=0 if self._is_stalled else _LOCK_TIMEOUT_SECONDS):
            if self._is_stalled or (progress == recorder.progress and not recorder.paused):
                self._is_stalled = True
                recorder.add_notice("overlapping-runs", _OVERLAP_NOTICE, echo=True)
                return False
            progress = recorder.progress
        return True

    def _run_observed(self, run_session: Callable[[Any], Any], signature: list[Any], options: Any) -> Any:
        recorder, server = self._recorder, self._server
        key = tuple([item if isinstance(item, str) else id(item) for item in signature])
        cached = self._executors.get(key)
        if cached:
            with recorder.contain_errors():
                cached[0].begin_run(recorder)
        elif not recorder.active:
            recorder.begin_run()
        plan = recorder.plan
        server.executor = cached[0] if cached else None
        if not recorder.active or (cached and plan.is_idle):
            return run_session(options)

        run_options = config_pb2.RunOptions()
        for item in filter(None, (options, self._options)):
            run_options.MergeFrom(item)
        if plan.may_stop or (not cached and plan.get_stop_reason_before_run(recorder.run + 1)):
            # Run one op at a time. Otherwise the reply for one tensor can release another.
            run_options.inter_op_thread_pool = -1
        server.executor = None
        results = recorder.call_interruptibly(lambda: run_session(run_options))
        if server.executor:
            if len(self._executors) >= _MAX_CACHED_EXECUTORS:
                self._executors.clear()
            self._executors[key] = server.executor, signature
        return results


def _get_single_address(addresses: str | int | Sequence[str]) -> str | int:
    if not isinstance(addresses, list | tuple):
        return addresses  # type: ignore[return-value]
    if len(addresses) != 1:
        raise UserError(f"DebugSession takes one debugger address, but got {len(addresses)}")
    return str(addresses[0])


def _build_unoptimized_config() -> Any:
    config = config_pb2.ConfigProto()
    config.graph_options.optimizer_options.opt_level = config_pb2.OptimizerOptions.L0
    # Inlining is the only rewrite that stays enabled, so that the ops of a tf.function are observed.
    config.graph_options.rewrite_options.optimizers.append("function")
    config.graph_options.rewrite_options.min_graph_nodes = -1
    return config
