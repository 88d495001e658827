"""What each framework's op types compute, as far as the analyses depend on it.

Every module of this package that defines `SEMANTICS` is a table, so a new framework needs one new module.
A recording stores only op names and its client, and the table is selected when it is read.
"""

from tfdbg_broker.analysis.op_semantics.registry import get_op_semantics
from tfdbg_broker.analysis.op_semantics.table import OpClass, OpSemantics, is_float_dtype

__all__ = ["OpClass", "OpSemantics", "get_op_semantics", "is_float_dtype"]
