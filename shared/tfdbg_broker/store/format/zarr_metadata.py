"""Encodes and parses the `zarr.json` files of a store's groups and arrays."""

from typing import Any

import msgspec

from tfdbg_broker.store.errors import DamagedStore
from tfdbg_broker.store.format.schema import METADATA, ArraySpec, Manifest
from tfdbg_broker.store.format.versions import FORMAT_KEY, FORMAT_VERSION, check_format_version


class _NodeMetadata(msgspec.Struct):
    attributes: dict[str, Any] = {}


def encode_group_metadata(attributes: Any) -> bytes:
    """Return the `zarr.json` of a group with `attributes`."""
    return msgspec.json.encode({"zarr_format": 3, "node_type": "group", "attributes": attributes})


def encode_array_metadata(spec: ArraySpec, length: int, attributes: Any, compressed: bool = False) -> bytes:
    """Return the `zarr.json` of the array `spec` with `length` bytes of data and `attributes`.

    `compressed` declares zstd chunks. An array of one chunk declares a chunk of exactly its size, so that it
    needs no padding.
    """
    row_count = length // spec.row_bytes
    codecs: list[Any] = [{"name": "bytes", "configuration": {"endian": "little"}}]
    if compressed:
        codecs.append({"name": "zstd", "configuration": {"level": 1, "checksum": True}})
    chunk_shape = [min(row_count, spec.chunk_rows) or 1, *spec.shape]
    return msgspec.json.encode(
        {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [row_count, *spec.shape],
            "data_type": spec.dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
            "chunk_key_encoding": {
                "name": "v2" if compressed else "default",
                "configuration": {"separator": "."},
            },
            "fill_value": {"bool": False, "complex64": [0, 0], "complex128": [0, 0]}.get(spec.dtype, 0),
            "codecs": codecs,
            "attributes": attributes,
        }
    )


def encode_unfinished_metadata(spec: ArraySpec, attributes: dict[str, object]) -> bytes:
    """Return a `zarr.json` that shows the array `spec` as empty, with `attributes` and `unfinished`."""
    return encode_array_metadata(spec, 0, {"unfinished": True} | attributes)


def parse_attributes(metadata: bytes, subject: str) -> dict[str, Any]:
    """Return the attributes in `metadata`, after checking their format version. Errors name `subject`."""
    try:
        attributes = msgspec.json.decode(metadata, type=_NodeMetadata).attributes
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise _build_parse_error(subject, error) from None
    check_format_version(attributes.get(FORMAT_KEY, FORMAT_VERSION), subject)
    return attributes


def parse_manifest(metadata: bytes, subject: str) -> Manifest:
    """Return the manifest in `metadata`, the `zarr.json` of a recording. Errors name `subject`."""
    try:
        return msgspec.convert(parse_attributes(metadata, subject), Manifest)
    except msgspec.ValidationError as error:
        raise _build_parse_error(subject, error) from None


def _build_parse_error(subject: str, cause: Exception) -> DamagedStore:
    return DamagedStore(f"{subject} is damaged: its {METADATA} cannot be read ({cause})")
