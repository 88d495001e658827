"""Names modules, parameters and buffers by their paths in the model."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten_with_path

from tfdbg_broker.errors import UserError
from tfdbg_broker.probe.core import scopes
from tfdbg_broker.probe.torch.tensors.versions import VersionRegistry
from tfdbg_broker.probe.torch.tensors.weights import ModuleInfo, TrackedWeight

Models = nn.Module | Mapping[str, nn.Module] | Sequence[nn.Module] | None

_PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_MAX_NAMED_ITEMS = 64  # a longer list of tensors is data, not a set of named inputs


def unwrap_module(module: nn.Module) -> nn.Module | None:
    """Return the model inside `module` if that is a data-parallel or compile wrapper, or else None."""
    children = module.__dict__.get("_modules", {})
    model: nn.Module | None = children.get(
        "module" if isinstance(module, _PARALLEL_WRAPPERS) else "_orig_mod"
    )
    return model


def name_models(models: Models) -> list[tuple[str | None, nn.Module]]:
    """Return each of `models` with its name: "" for a single model, and None if its class names it."""
    named_models: list[tuple[str | None, Any]] = [("", models)]
    if models is None:
        named_models = []
    elif isinstance(models, Mapping):
        named_models = [(scopes.normalize_name(name), model) for name, model in models.items()]
    elif isinstance(models, list | tuple):
        named_models = [(None, model) for model in models]
    for _, model in named_models:
        if not isinstance(model, nn.Module):
            raise UserError(
                f"model= takes a torch.nn.Module, or a dict or list of them, but got {type(model).__name__}"
            )
    return named_models


class ModuleRegistry:
    """The modules and weights of all models that the program has passed or called."""

    def __init__(self, reserve_name: Callable[[str], str], versions: VersionRegistry) -> None:
        self._reserve_name, self._versions = reserve_name, versions
        self._modules_by_id: dict[int, ModuleInfo] = {}
        self._models: list[ModuleInfo] = []
        self._weights: dict[str, TrackedWeight] = {}
        self._parameter_names: dict[type, list[str]] = {}

    def add_model(self, model: nn.Module, name: str | None) -> ModuleInfo:
        """Register `model` and its weights under `name`, or under its class name if `name` is None."""
        while (inner := unwrap_module(model)) is not None:
            model = inner
        if name is None:
            name = self._reserve_name(type(model).__name__)
        info = self._modules_by_id[id(model)] = ModuleInfo(model, name, is_model=True)
        self._models.append(info)
        self._scan_model(model, info.path)
        return info

    def enter_module(
        self, module: nn.Module, caller: ModuleInfo | None, is_recomputation: bool
    ) -> ModuleInfo:
        """Return the record of `module`, with the scope of its call from `caller`.

        `is_recomputation` is set when checkpointing repeats a call without its original callers.
        """
        info = self._find_info(module)
        if info is None and next(module.parameters(), None) is not None:
            self.scan_weights()
            info = self._find_info(module) or self.add_model(module, None)
        elif info is None:
            info = ModuleInfo(module, type(module).__name__, is_model=False)
        if caller:
            if id(module) not in caller.child_paths or not self._find_info(module):
                caller.child_paths[id(module)] = self._find_relative_path(caller, module, info)
            info.scope = scopes.join(scopes.get_current(), caller.child_paths[id(module)])
        elif not is_recomputation:
            info.scope = scopes.join(scopes.get_current(), info.path)
        return info

    def scan_weights(self) -> None:
        """Locate all weights again, since they get new storages when a model is moved, cast or extended."""
        self._modules_by_id = {
            key: info for key, info in self._modules_by_id.items() if info.module() is not None
        }
        self._models = [info for info in self._models if info.module() is not None]
        for info in self._models:
            if (model := info.module()) is not None:
                self._scan_model(model, info.path)

    def get_parameters(self) -> list[TrackedWeight]:
        """Return the parameters of all registered models."""
        return [weight for weight in self._weights.values() if weight.op == "parameter"]

    def name_arguments(
        self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[tuple[str, torch.Tensor]]:
        """Return the tensors in `args` and `kwargs`, each with its parameter name in `module.forward`."""
        if type(module) not in self._parameter_names:
            self._parameter_names[type(module)] = _list_positional_names(module)
        parameter_names = self._parameter_names[type(module)]
        named = [
            (parameter_names[index] if index < len(parameter_names) else "input", arg)
            for index, arg in enumerate(args)
        ]
        tensors = []
        for name, argument in [*named, *kwargs.items()]:
            if isinstance(argument, torch.Tensor):
                tensors.append((name, argument))
            elif isinstance(argument, dict | list | tuple) and len(argument) <= _MAX_NAMED_ITEMS:
                for path, leaf in tree_flatten_with_path(argument)[0]:
                    if isinstance(leaf, torch.Tensor):
                        tensors.append((".".join([name, *(str(key).strip("[]'.") for key in path)]), leaf))
        return tensors

    def _find_info(self, module: nn.Module) -> ModuleInfo | None:
        info = self._modules_by_id.get(id(module))
        return info if info and info.module() is module else None

    def _find_relative_path(self, caller: ModuleInfo, module: nn.Module, info: ModuleInfo) -> str:
        parent = caller.module()
        for path, child in _walk_modules(parent, "", set()) if parent is not None else ():
            if child is module:
                return path
        return info.path.rpartition("/")[2]

    def _scan_model(self, model: nn.Module, root: str) -> None:
        visited_ids: set[int] = set()
        for path, module in _walk_modules(model, root, set()):
            info = self._find_info(module)
            if info is None:
                info = self._modules_by_id[id(module)] = ModuleInfo(module, path, is_model=False)
            for op, members in (("parameter", module._parameters), ("buffer", module._buffers)):
                for label, tensor in members.items():
                    if tensor is None or id(tensor) in visited_ids:
                        continue
                    visited_ids.add(id(tensor))
                    name = scopes.join(info.path, label).replace("/", ".")
                    weight = self._weights.get(name)
                    if weight is None:
                        learned = op == "parameter" or label.startswith("running_")
                        weight = TrackedWeight(self._reserve_name(name), op, info, learned, label, info.scope)
                        self._weights[name] = weight
                    version = self._versions.locate_tensor(tensor)
                    storage = version.storage
                    storage.weights = storage.weights or {}
                    storage.weights[version.layout] = weight
                    weight.device, weight.dtype = storage.device, version.layout.name


def _walk_modules(module: nn.Module, path: str, visited_ids: set[int]) -> Iterator[tuple[str, nn.Module]]:
    while (inner := unwrap_module(module)) is not None:
        module = inner
    if id(module) not in visited_ids:
        visited_ids.add(id(module))
        yield path, module
        for name, child in module._modules.items():
            if child is not None:
                yield from _walk_modules(child, scopes.join(path, name), visited_ids)


def _list_positional_names(module: nn.Module) -> list[str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (ValueError, TypeError):  # TorchScript's methods have no signature
        return []
    return [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
