"""The main loop of ingest. It opens its ports once history and control have responded."""

import asyncio
import gc
import logging
import signal

import psutil
import uvloop

from tfdbg_broker.bus.channel import HEARTBEAT_SECONDS, HEARTBEAT_TIMEOUT_SECONDS, Channel
from tfdbg_broker.common.heartbeat import HeartbeatSender
from tfdbg_broker.common.settings import ReadyCallback, Settings, format_client_address
from tfdbg_broker.common.shared_memory import SharedMemoryArena
from tfdbg_broker.ingest.control_client import ControlClient
from tfdbg_broker.ingest.grpc_server import BoundPort, bind_ports
from tfdbg_broker.ingest.handler_context import HandlerContext
from tfdbg_broker.ingest.history_client import HistoryClient
from tfdbg_broker.ingest.session_resolver import SessionResolver
from tfdbg_broker.proto.bus import FromHistory

_GRACE_PERIOD_SECONDS = 1.3  # for runs in progress to finish, within the 3 s that stopping normally takes
_PORTS_CLOSE_SECONDS = 0.03  # gRPC does not report when its listeners have closed
_HISTORY_IDLE_TIMEOUT_SECONDS = 1.0
_GC_THRESHOLD = 20_000  # above the objects in one segment, which reference counting frees

log = logging.getLogger(__name__)


def serve(settings: Settings, ready: ReadyCallback) -> None:
    """Run ingest with `settings` until SIGTERM. Call `ready` with the port numbers once they are open."""
    uvloop.run(_run_service(settings, ready))


async def _run_service(settings: Settings, ready: ReadyCallback) -> None:
    HeartbeatSender(settings.heartbeat_fd).send_from_event_loop()
    channel: Channel[FromHistory] = Channel(
        settings.history_endpoint, settings.curve, FromHistory, listen=False
    )
    history = HistoryClient(channel, SharedMemoryArena(settings.arena_fd))
    control = ControlClient(settings, history)
    registry = control.registry
    history.on_disk_state_change = lambda: registry.set_disk_full(history.disk_warning is not None)
    handler_context, resolver = HandlerContext(history, registry), SessionResolver(registry)
    ports = bind_ports(settings, handler_context, resolver)
    control.addresses = tuple(format_client_address(settings.debugger_host, port.number) for port in ports)

    main_loop = asyncio.create_task(
        _run_main_loop(settings, handler_context, resolver, control, ports, ready)
    )
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, main_loop.cancel)
    await asyncio.wait([main_loop])
    await _release_clients(handler_context, resolver, ports)
    unacked_bytes = await history.close(_HISTORY_IDLE_TIMEOUT_SECONDS)
    control.close()
    if unacked_bytes:
        log.warning(
            "history did not acknowledge the last %s bytes, so they may not be stored", f"{unacked_bytes:,}"
        )
    if not main_loop.cancelled():
        main_loop.result()


async def _run_main_loop(
    settings: Settings,
    handler_context: HandlerContext,
    resolver: SessionResolver,
    control: ControlClient,
    ports: list[BoundPort],
    ready: ReadyCallback,
) -> None:
    """Restore the clients into `resolver`, open `ports`, and then send heartbeats until cancelled.

    Heartbeats go to `control` and to the history client of `handler_context`. `ready` is called with the port
    numbers once they are open. `settings` has the endpoints to name in a warning if startup is slow.
    """
    loop = asyncio.get_running_loop()
    warning_format = "waiting for control at %s and history at %s: start both, with the same bus key"
    warning_timer = loop.call_later(
        2 * HEARTBEAT_TIMEOUT_SECONDS,
        log.warning,
        warning_format,
        settings.control_endpoint,
        settings.history_endpoint,
    )
    resumable, previous_states = await asyncio.gather(
        handler_context.history.request_resumable(psutil.pids()), control.wait_for_initial_state()
    )
    warning_timer.cancel()
    resolver.restore_sessions(resumable, previous_states)
    for port in ports:
        await port.server.start()
    gc.freeze()  # otherwise every full collection traverses all imported modules
    gc.set_threshold(_GC_THRESHOLD)
    control.send_status()
    ready(tuple(port.number for port in ports))
    while True:
        handler_context.history.send_heartbeat([client.recording for client in handler_context.registry.live])
        await asyncio.sleep(HEARTBEAT_SECONDS)
        health_only = handler_context.registry.policy.health_only
        handler_context.registry.set_store_stalled(
            handler_context.history.has_stall_timed_out(health_only=health_only)
        )
        resolver.close_ended_sessions()
        handler_context.peer_finder.remove_ended_processes()
        control.send_status()


async def _release_clients(
    handler_context: HandlerContext, resolver: SessionResolver, ports: list[BoundPort]
) -> None:
    """Close `ports`, let every client in `handler_context` continue, and close the recordings.

    `resolver` first closes the sessions that have ended, so that only the others count as interrupted.
    """
    servers_stopped = asyncio.gather(*(port.server.stop(_GRACE_PERIOD_SECONDS) for port in ports))
    handler_context.ports_closed = asyncio.ensure_future(asyncio.sleep(_PORTS_CLOSE_SECONDS))
    for client in handler_context.registry.live:
        for stream in client.streams:
            stream.release_client()
    handler_context.registry.release_all()
    await servers_stopped
    resolver.close_ended_sessions()
    if any(client.opened.client == "stock" for client in handler_context.registry.live):
        log.warning("a stock client is still running: it will wait at its next run until a broker is back")
    for client in handler_context.registry.live:
        client.close("interrupted")
