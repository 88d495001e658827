"""The records of a model's modules and weights, to which storages and tensor versions refer."""

import weakref

from msgspec import Struct
from torch import nn

from tfdbg_broker.probe.core import scopes
from tfdbg_broker.proto.events import VariableKind


class ModuleInfo:
    """The path and current scope of a module within a model."""

    __slots__ = ("child_paths", "is_model", "module", "path", "scope")

    def __init__(self, module: nn.Module, path: str, is_model: bool) -> None:
        self.module = weakref.ref(module)
        self.path = path
        self.scope = path  # of its latest call, which `probe.scope` may have changed
        self.is_model = is_model
        self.child_paths: dict[int, str] = {}  # the relative path of each module that it has called, by id


class TrackedWeight(Struct, eq=False):
    """A parameter, a buffer, or a plain tensor that requires a gradient."""

    name: str
    op: str
    module_info: ModuleInfo | None
    learned: bool  # False for a constant, such as a mask, which may contain infinities by design
    label: str = ""  # its name within its module
    scope: str = ""
    device: str = ""
    dtype: str | None = None

    @property
    def variable_kind(self) -> VariableKind:
        """The kind of variable that its nodes record."""
        return "buffer" if self.op == "buffer" else "parameter"

    @property
    def optimizer_scope(self) -> str:
        """The scope of the optimizer's ops and state for this weight."""
        return scopes.join(self.scope, f"optimizer/{self.label}")
