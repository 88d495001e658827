"""Finalizes and compresses arrays that have stopped growing."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from tfdbg_broker.store.format import schema, zarr_metadata
from tfdbg_broker.store.format.schema import ArraySpec
from tfdbg_broker.store.io.chunk_reader import ChunkReader, compress_chunk
from tfdbg_broker.store.io.file_writer import FileWriter, link_or_copy, replace_file


class FinalArray(NamedTuple):
    """An array with its final length in bytes and its Zarr attributes."""

    spec: ArraySpec
    length: int
    attributes: dict[str, object]

    def get_file_size(self) -> int:
        """Return the uncompressed size of each chunk file. Zarr requires all to be equal."""
        return min(self.length, self.spec.chunk_bytes)


def finalize_array(files: FileWriter, array: FinalArray) -> None:
    """Pad the last chunk of `array` and write its full shape through `files`, so that plain Zarr reads it."""
    spec = array.spec
    if array.length:
        last_chunk = spec.count_chunks(array.length) - 1
        size = files.get_size(spec.get_chunk_key(last_chunk))
        if size < spec.get_chunk_size(last_chunk, array.length):
            return  # padding would turn the missing bytes into zeros
        if size != array.get_file_size():
            files.resize_file(spec.get_chunk_key(last_chunk), array.get_file_size())
    files.write_metadata(spec.path, zarr_metadata.encode_array_metadata(spec, array.length, array.attributes))


def write_compressed_chunk(
    chunks: ChunkReader, files: FileWriter, array: FinalArray, chunk: int, durable: bool = False
) -> int:
    """Write a compressed copy of `chunk` of `array` beside the raw file, and return its size.

    `chunks` reads the raw data, and `files` gives the copy's path. `durable` syncs the copy to disk.
    """
    spec = array.spec
    start = chunk * spec.chunk_bytes
    data = chunks.read_view(spec, start, start + spec.get_chunk_size(chunk, array.length))
    frame = compress_chunk(
        data if len(data) == array.get_file_size() else np.pad(data, (0, array.get_file_size() - len(data)))
    )
    replace_file(files.get_path(spec.get_chunk_key(chunk, compressed=True)), frame, durable)
    return len(frame)


def compress_array(
    chunks: ChunkReader,
    files: FileWriter,
    array: FinalArray,
    durable: bool = False,
    is_low_on_space: bool = False,
    report_progress: Callable[[int], object] = int,
) -> None:
    """Compress every chunk of `array`. An interrupted call can be repeated.

    The raw chunks are deleted only after the metadata refers to the compressed ones. With `is_low_on_space`
    each is deleted immediately instead, and plain Zarr sees no rows until the end. `durable` syncs the new
    files first, and `report_progress` receives the raw size of each chunk.
    """
    spec, previous_inode = array.spec, None
    chunk_numbers = range(spec.count_chunks(array.length))

    def write_metadata(metadata: bytes) -> None:
        replace_file(files.get_path(f"{spec.path}/{schema.METADATA}"), metadata, durable)

    def remove_raw_chunks(chunk_numbers: Iterable[int]) -> None:
        if durable:
            files.sync_directory(spec.path)
        for chunk in chunk_numbers:
            files.remove_file(spec.get_chunk_key(chunk))

    files.check_directory(spec.path)
    if is_low_on_space:
        write_metadata(zarr_metadata.encode_unfinished_metadata(spec, array.attributes))
    for chunk in chunk_numbers:
        inode = files.get_inode(spec.get_chunk_key(chunk))
        compressed_key = spec.get_chunk_key(chunk, compressed=True)
        if files.get_inode(compressed_key) is None:
            if inode is not None and inode == previous_inode:
                link_or_copy(
                    files.get_path(spec.get_chunk_key(chunk - 1, compressed=True)),
                    files.get_path(compressed_key),
                )
            else:
                write_compressed_chunk(chunks, files, array, chunk, durable)
        if is_low_on_space:
            remove_raw_chunks([chunk])
        previous_inode = inode
        report_progress(spec.get_chunk_size(chunk, array.length))
    write_metadata(zarr_metadata.encode_array_metadata(spec, array.length, array.attributes, compressed=True))
    remove_raw_chunks(chunk_numbers)
