"""Patches TensorFlow's entry points. On a thread without a probe, each patch calls the original."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import backprop, context, core, execute
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.framework import func_graph, op_callbacks, ops

from tfdbg_broker.probe.core import PatchSet, scopes
from tfdbg_broker.probe.tensorflow import keras_conventions, other_threads
from tfdbg_broker.probe.tensorflow.function import cache
from tfdbg_broker.probe.tensorflow.hook_handlers import HookHandlers, get_current_handlers

# Modules are looked up, never imported: a program that has not loaded one does not use it.
_OPTIMIZER_METHODS = (
    *keras_conventions.OPTIMIZER_METHODS,
    ("tensorflow.python.training.optimizer", "Optimizer", "apply_gradients"),
)

Original = Callable[..., Any]
_lock = threading.Lock()
_probe_count = 0
_patches = PatchSet()
_wrappers: dict[Original, Original] = {}


@contextmanager
def install_hooks(handlers: HookHandlers) -> Iterator[None]:
    """Route this thread's TensorFlow calls to `handlers`. The last context to exit removes the patches."""
    global _probe_count
    with _lock:
        _probe_count += 1
    try:
        with _lock:
            if not _patches:
                _patch_tensorflow()
        op_callbacks.add_op_callback(handlers)
        try:
            yield
        finally:
            op_callbacks.remove_op_callback(handlers)
    finally:
        with _lock:
            _probe_count -= 1
            if _probe_count:
                # Removing one thread's last op callback disables slow-path callbacks for all threads.
                execute.execute = execute.execute_with_callbacks
            else:
                pywrap_tfe.TFE_Py_RegisterGradientFunction(backprop._gradient_function)
                _patches.restore_all()


def _patch_tensorflow() -> None:
    _patch_attribute(AtomicFunction, "call_flat", HookHandlers.call_function, _call_unobserved)
    _patch_attribute(execute, "execute_with_callbacks", HookHandlers.execute_op)
    _patch_attribute(core, "_status_to_exception", HookHandlers.convert_status)
    _patch_attribute(func_graph, "func_graph_from_py_func", HookHandlers.trace_function)
    _patch_attribute(Function, "_initialize_uninitialized_variables", HookHandlers.call_untraced)
    _patch_attribute(func_graph.FuncGraph, "_create_op_internal", HookHandlers.create_op)
    _patch_attribute(execute, "record_gradient", HookHandlers.record_tape_op)
    _patch_attribute(backprop.GradientTape, "gradient", HookHandlers.compute_gradient, _train_unobserved)
    _patch_attribute(backprop.GradientTape, "__enter__", HookHandlers.start_tape)
    _patch_attribute(ops._EagerTensorBase, "_numpy", HookHandlers.read_tensor)
    _patch_attribute(ops.name_scope_v2, "__enter__", _enter_scope)
    _patch_attribute(ops.name_scope_v2, "__exit__", _exit_scope)
    for module, class_name, method in _OPTIMIZER_METHODS:
        if owner := getattr(sys.modules.get(module), class_name, None):
            _patch_attribute(owner, method, HookHandlers.apply_optimizer, _train_unobserved)
    for owner in keras_conventions.list_variable_classes():
        _patch_attribute(owner, "__tf_tensor__", _read_keras_variable)
    pywrap_tfe.TFE_Py_RegisterGradientFunction(
        _wrap_function(backprop._gradient_function, HookHandlers.differentiate_op)
    )


def _patch_attribute(owner: Any, name: str, hook: Original, fallback: Original | None = None) -> None:
    if original := vars(owner).get(name):
        _patches.replace_attribute(owner, name, _wrap_function(original, hook, fallback))


def _wrap_function(original: Original, hook: Original, fallback: Original | None = None) -> Original:
    """Return a wrapper of `original` that calls `hook` on a thread with a probe, and otherwise `fallback`.

    `_train_unobserved` and `HookHandlers.convert_status` rely on the wrapper adding exactly one frame.
    """
    if original not in _wrappers:

        @wraps(original)
        def dispatch_call(*arguments: Any, **options: Any) -> Any:
            if handlers := get_current_handlers(context.context()):
                return hook(handlers, original, *arguments, **options)
            if fallback:
                return fallback(original, *arguments, **options)
            return original(*arguments, **options)

        dispatch_call.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph skips it
        _wrappers[original] = dispatch_call
    return _wrappers[original]


def _call_unobserved(original: Original, function: Any, *arguments: Any) -> Any:
    if context.executing_eagerly():
        other_threads.check_function_call(function)
    return cache.call_unobserved(function, arguments)


def _train_unobserved(original: Original, *arguments: Any, **options: Any) -> Any:
    # The gradient of a `tf.py_function` uses a tape on one of TensorFlow's threads, inside an observed call.
    if context.executing_eagerly() and not sys._getframe(2).f_code.co_filename.endswith("script_ops.py"):
        other_threads.notify_unobserved_training()
    return original(*arguments, **options)


def _read_keras_variable(
    handlers: HookHandlers, original: Original, variable: Any, *arguments: Any, **options: Any
) -> Any:
    keras_conventions.register_variable_path(variable)
    return original(variable, *arguments, **options)


def _enter_scope(handlers: HookHandlers, original: Original, scope: Any) -> Any:
    scope_name, name = original(scope), scope.name
    # As in TensorFlow, a name that ends with a slash is an absolute path.
    scopes.push(name.rstrip("/") if name.endswith("/") else scopes.join(scopes.get_current(), name))
    return scope_name


def _exit_scope(handlers: HookHandlers, original: Original, scope: Any, *exception: Any) -> Any:
    scopes.pop()
    return original(scope, *exception)
