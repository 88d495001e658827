"""Pins every tag, field name, field order, column and path that a store contains.

Writer and reader share these definitions, so a rename passes every round-trip test and still makes existing
stores unreadable. Extend these lists for a new field; never edit a name in them.
"""

import msgspec
from msgspec import inspect

from tfdbg_broker.proto.events import Health, ProgramException, SourceFile
from tfdbg_broker.store.format import schema

STORED_TYPES = (schema.Manifest, schema.CatalogRecord, schema.GraphRecord, SourceFile, ProgramException)

FIELDS_BY_TAG = {
    "watch": "id tensor device debug_op",
    "form": "dtype shape",
    "storage": "watch form chunk_rows",
    "pieces": "watch storage chunks",
    "kind": "kind",
    "series": "scope name",
    "Notice": "code text count",
    "GraphPart": "graph nodes gates",
    "Stacks": "frames stacks nodes graph",
    "SourceFile": "path lines modified",
    "exception": "exception_type message traceback run frames node op inputs",
    "Opened": "label client started host identity processes job_keys rank world_size",
    "Closed": "outcome time",
}
UNTAGGED_FIELDS = [
    "opened table_chunk_rows packed_tables tfdbg_broker_format version closed position lengths watches "
    "value_bytes lag evicted sealed compacting compacted",
    "epoch sequence batch",
    "pid started",
    "graphs feeds fetches targets devices phase",
    "name op device inputs control_inputs outputs scope role weight forward note opaque variable_kind",
    "tensor dtype shape health",
]
POSITIONAL_FIELDS = [
    "node slot debug_op gated tensor",
    "file line function user",
    "nan neg_inf negative zero positive pos_inf min max mean std",
]
LITERAL_VALUES = [
    "finished gone interrupted failed",
    "op feed weight gradient update",
    "parameter buffer optimizer_state metric",
]
COLUMNS = {
    "index": "watch:int32 run:int32 form:int32 initialized:bool inferred:bool bad:bool nan:int64 "
    "neg_inf:int64 negative:int64 zero:int64 positive:int64 pos_inf:int64 min:float64 max:float64 "
    "mean:float64 std:float64 storage:int8 offset:int64 size:int64",
    "runs": "started:float64 kind:int32 first_row:int64",
    "run_updates": "run:int32 ended:float64 kind:int32 complete:bool",
    "reports": "series:int32 run:int32 value:float64",
}


def list_stored_types(kind):
    """Return each type description of class `kind` that is reachable from `STORED_TYPES`."""
    pending, visited = list(inspect.multi_type_info(STORED_TYPES)), {}
    while pending:
        item = pending.pop()
        if isinstance(item, tuple):
            pending += item
        elif isinstance(item, inspect.Type | inspect.Field) and id(item) not in visited:
            visited[id(item)] = item
            pending += msgspec.structs.astuple(item)
    return [item for item in visited.values() if isinstance(item, kind)]


def join_field_names(struct):
    return " ".join(field.encode_name for field in struct.fields)


def test_tags_and_their_fields_are_unchanged():
    tagged = [struct for struct in list_stored_types(inspect.StructType) if struct.tag is not None]
    assert {struct.tag: join_field_names(struct) for struct in tagged} == FIELDS_BY_TAG
    assert {(struct.tag_field, struct.array_like) for struct in tagged} == {("type", False)}


def test_fields_of_untagged_objects_are_unchanged():
    structs = list_stored_types(inspect.StructType)
    fields = [join_field_names(struct) for struct in structs if struct.tag is None and not struct.array_like]
    assert sorted(fields) == sorted(UNTAGGED_FIELDS)


def test_field_order_of_arrays_is_unchanged():
    arrays = [struct for struct in list_stored_types(inspect.StructType) if struct.array_like]
    arrays += list_stored_types(inspect.NamedTupleType)
    assert sorted(map(join_field_names, arrays)) == sorted(POSITIONAL_FIELDS)
    assert Health in [array.cls for array in arrays]


def test_literal_values_are_unchanged():
    values = {frozenset(literal.values) for literal in list_stored_types(inspect.LiteralType)}
    assert values == {frozenset(text.split()) for text in LITERAL_VALUES}


def test_columns_logs_and_storage_codes_are_unchanged():
    columns = {
        table: " ".join(f"{name}:{dtype}" for name, dtype in dtypes.items())
        for table, dtypes in schema.TABLES.items()
    }
    assert columns == COLUMNS
    assert schema.LOGS == ("catalog", "graphs", "sources", "exceptions")
    assert (schema.STACKED, schema.FLAT, schema.NOT_KEPT, schema.OVER_BUDGET) == (0, 1, -1, -2)


def test_paths_are_unchanged():
    forms = [schema.Form("float32", (2, 3))]
    stacked, flat = (schema.build_value_spec(schema.StorageRecord(7, form, 4), forms) for form in (0, None))
    assert schema.get_manifest_key("id") == "recordings/id/zarr.json"
    assert schema.build_column_spec("index", "run", 4).get_chunk_key(1) == "index/run/c.1"
    assert schema.build_log_spec("catalog").get_chunk_key(0) == "catalog/c.0"
    assert stacked.get_chunk_key(1) == "watches/7/c.1.0.0"
    assert stacked.get_chunk_key(1, compressed=True) == "watches/7/1.0.0"
    assert stacked.get_piece_spec(2).path == "watches/7-parts/stacked-2"
    assert (flat.path, flat.get_piece_spec(2).path) == ("watches/7-parts/flat", "watches/7-parts/flat-2")
