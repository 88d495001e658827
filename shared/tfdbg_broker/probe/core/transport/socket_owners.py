"""Determines which user owns the other end of this process's loopback connections.

gRPC does not expose a channel's socket, so every connection of this process to the port is checked. The
check reads established connections, not the listener before a connection, so a listener that is replaced
in between cannot pass it.
"""

import contextlib
import ipaddress
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

SocketAddress = tuple[str, int]

_LISTEN_STATE = "0A"
_IDENTITY_UID_MAP = ["0", "0", "4294967295"]


class LoopbackConnection(NamedTuple):
    """One of this process's loopback connections, and the owner of its other end."""

    local_address: SocketAddress
    is_trusted: bool  # the other end belongs to this process's user, or to root
    owner_uid: int | None = None  # of the other end, where the operating system reports it


class _SocketTableRow(NamedTuple):
    local_address: SocketAddress
    remote_address: SocketAddress
    is_listening: bool
    uid: int
    inode: int  # 0 before `accept` and after `close`, when `uid` is not meaningful


def list_loopback_connections(port: int) -> list[LoopbackConnection]:
    """List this process's TCP connections to `port` on loopback. The list is empty if they cannot be read."""
    try:
        return read_socket_tables(port) if sys.platform == "linux" else scan_user_processes(port)
    except (OSError, psutil.Error):
        return []


def read_socket_tables(port: int) -> list[LoopbackConnection]:
    """List the loopback connections to `port` from Linux's socket tables, which give each socket's uid."""
    rows = list(_read_rows(port))
    own_sockets = set(_read_descriptor_targets())
    trusted_uids = {0, psutil.Process().uids().effective} - {_read_unmapped_uid()}
    open_rows = {(row.local_address, row.remote_address): row for row in rows if row.inode}
    listeners = [row for row in rows if row.is_listening]
    connections = []
    for row in rows:
        host, remote_port = row.remote_address
        if f"socket:[{row.inode}]" in own_sockets and remote_port == port and _is_loopback(host):
            # Docker without its userland proxy redirects the connection out of this network namespace,
            # and keeps only a listener here.
            peer = open_rows.get((row.remote_address, row.local_address))
            uids = {peer.uid} if peer else {listener.uid for listener in listeners}
            untrusted_uids = uids - trusted_uids
            is_trusted = bool(uids) and not untrusted_uids
            owner_uid = min(untrusted_uids or uids, default=None)
            connections.append(LoopbackConnection(row.local_address, is_trusted, owner_uid))
    return connections


def scan_user_processes(port: int) -> list[LoopbackConnection]:
    """List the loopback connections to `port`, searching this user's processes for their other ends.

    macOS and Windows do not let an unprivileged process inspect other users' processes, root's included.
    """
    current_process = psutil.Process()
    connections = [
        (local, remote)
        for local, remote in _list_address_pairs(current_process)
        if remote[1] == port and _is_loopback(remote[0])
    ]
    unmatched = {(remote, local) for local, remote in connections}
    username = current_process.username()
    for pid in reversed(psutil.pids()):
        if not unmatched:
            break
        with contextlib.suppress(OSError, psutil.Error):
            if (process := psutil.Process(pid)).username() == username:
                unmatched.difference_update(_list_address_pairs(process))
    return [LoopbackConnection(local, (remote, local) not in unmatched) for local, remote in connections]


def normalize_host(host: str | bytes) -> str:
    """Return the IP address `host` in canonical text form, with an IPv4-mapped address as IPv4."""
    address = ipaddress.ip_address(host)
    return str(getattr(address, "ipv4_mapped", None) or address)


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def _list_address_pairs(process: psutil.Process) -> list[tuple[SocketAddress, SocketAddress]]:
    return [
        (
            (normalize_host(connection.laddr[0]), connection.laddr[1]),
            (normalize_host(connection.raddr[0]), connection.raddr[1]),
        )
        for connection in process.net_connections("tcp")
        if connection.laddr and connection.raddr
    ]


def _read_rows(port: int) -> Iterator[_SocketTableRow]:
    suffix = f":{port:04X}"
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/self/net/{table}") as lines:
            for fields in (line.split() for line in lines if suffix in line):
                local, remote, state = fields[1:4]
                if local.endswith(suffix) or remote.endswith(suffix):
                    addresses = _parse_address(local), _parse_address(remote)
                    yield _SocketTableRow(*addresses, state == _LISTEN_STATE, int(fields[7]), int(fields[9]))


def _parse_address(text: str) -> SocketAddress:
    """Parse `text`, an address of the socket table: 32-bit words in native byte order, and a port."""
    host, port = text.split(":")
    words = (int(host[start : start + 8], 16) for start in range(0, len(host), 8))
    return normalize_host(b"".join(word.to_bytes(4, sys.byteorder) for word in words)), int(port, 16)


def _read_descriptor_targets() -> Iterator[str]:
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            yield os.readlink(f"/proc/self/fd/{descriptor}")


def _read_unmapped_uid() -> int | None:
    """Return the uid shown for every user outside this user namespace; None if all users are mapped."""
    try:
        if Path("/proc/self/uid_map").read_text().split() != _IDENTITY_UID_MAP:
            return int(Path("/proc/sys/kernel/overflowuid").read_text())
    except FileNotFoundError:  # a kernel without user namespaces
        pass
    return None
