"""Asks the operating system which process owns a connection, since a stock client sends no identity."""

import contextlib
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import psutil

from tfdbg_broker.proto.events import Process

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _WILDCARD = 4, 20, 0xFFFFFFFF
_INODE_OFFSET = 84  # in a netlink header followed by struct inet_diag_msg


class Peer(NamedTuple):
    """The remote end of a connection."""

    host: str
    port: int  # the broker's debugger port
    process: Process | None  # None on another machine, or for another user's process

    @property
    def identity(self) -> str:
        """The key by which a stock client is identified across connections."""
        if self.process:
            return f"process {self.process.pid} since {self.process.started:.0f} on port {self.port}"
        return f"host {self.host} on port {self.port}"


class PeerProcessFinder:
    """Maps connections to local processes, trying recently seen processes first."""

    def __init__(self) -> None:
        self._recent_processes: dict[int, Process] = {}  # by pid, most recently seen last

    def find_peer(self, peer: str, port: int) -> Peer:
        """Identify the gRPC address `peer`, such as "ipv4:127.0.0.1:51234", which is connected to `port`."""
        host, _, peer_port = unquote(peer).partition(":")[2].rpartition(":")
        host = host.strip("[]").partition("%")[0]
        pid = self._find_owner_pid(host, int(peer_port), port)
        with contextlib.suppress(psutil.Error):
            if pid is not None:
                self._recent_processes[pid] = (
                    self._recent_processes.pop(pid)
                    if pid in self._recent_processes
                    else describe_process(pid)
                )
                return Peer(host, port, self._recent_processes[pid])
        return Peer("localhost" if ipaddress.ip_address(host).is_loopback else host, port, None)

    def remove_ended_processes(self) -> None:
        """Remove the processes that have exited from the cache."""
        self._recent_processes = {
            pid: process for pid, process in self._recent_processes.items() if is_alive(process)
        }

    def _find_owner_pid(self, host: str, peer_port: int, local_port: int) -> int | None:
        # psutil reads the whole connection table, which on Linux costs more than a small training step.
        inode = _find_socket_inode(host, peer_port, local_port) if sys.platform == "linux" else None
        for pid in self._iter_candidate_pids() if inode != 0 else ():
            with contextlib.suppress(OSError, psutil.Error):
                if _has_socket(pid, inode) if inode else _has_connection(pid, host, peer_port, local_port):
                    return pid
        return None

    def _iter_candidate_pids(self) -> Iterable[int]:
        yield from reversed(list(self._recent_processes))
        yield from reversed(psutil.pids())


def describe_process(pid: int) -> Process:
    """Return the pid and start time of the process `pid`."""
    return Process(pid, psutil.Process(pid).create_time())


def is_alive(process: Process) -> bool:
    """Return whether `process` is still running, and is neither a zombie nor a reuse of its pid."""
    try:
        live_process = psutil.Process(process.pid)
        return (
            abs(live_process.create_time() - process.started) < 2
            and live_process.status() != psutil.STATUS_ZOMBIE
        )
    except psutil.Error:
        return False


def get_program_name(process: Process) -> str:
    """Return the module or script that `process` runs, or else its executable's name."""
    try:
        live_process = psutil.Process(process.pid)
        arguments = live_process.cmdline()
        if "-m" in arguments[:-1]:
            return arguments[arguments.index("-m") + 1]
        name: str = next(
            (Path(argument).name for argument in arguments if argument.endswith(".py")), live_process.name()
        )
    except psutil.Error:
        return f"process {process.pid}"
    return name.encode(errors="replace").decode()


def _find_socket_inode(host: str, peer_port: int, local_port: int) -> int | None:
    """Return the inode of the socket on `host` that connects `peer_port` to `local_port`.

    Return 0 if this machine has no such socket, and None if the kernel does not support the query.
    """
    address = ipaddress.ip_address(host)
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    packed = address.packed.ljust(16, b"\0")
    request = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _WILDCARD) + struct.pack(
        "!HH", peer_port, local_port
    )
    request += packed + packed + struct.pack("=III", 0, _WILDCARD, _WILDCARD)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as netlink:
            netlink.send(struct.pack("=IHHII", 16 + len(request), _SOCK_DIAG_BY_FAMILY, 1, 0, 0) + request)
            response = netlink.recv(4096)
    except OSError:
        return None
    if struct.unpack_from("=H", response, 4)[0] == _SOCK_DIAG_BY_FAMILY:
        return int(struct.unpack_from("=I", response, _INODE_OFFSET)[0])
    return None if address.is_loopback else 0


def _has_socket(pid: int, inode: int) -> bool:
    fd_directory, target = f"/proc/{pid}/fd", f"socket:[{inode}]"
    for descriptor in reversed(os.listdir(fd_directory)):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"{fd_directory}/{descriptor}") == target:
                return True
    return False


def _has_connection(pid: int, host: str, peer_port: int, local_port: int) -> bool:
    return any(
        connection.raddr
        and (connection.laddr.port, connection.raddr.port) == (peer_port, local_port)
        and connection.laddr.ip.removeprefix("::ffff:") == host
        for connection in psutil.Process(pid).net_connections("tcp")
    )
