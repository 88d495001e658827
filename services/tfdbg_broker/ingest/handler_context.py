"""The state that the handlers of both protocols share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tfdbg_broker.ingest.clients.registry import ClientRegistry
from tfdbg_broker.ingest.clients.session import ClientSession
from tfdbg_broker.ingest.history_client import HistoryClient
from tfdbg_broker.ingest.peer_process import PeerProcessFinder
from tfdbg_broker.stock.reassembly import MemoryQuota
from tfdbg_broker.stock.template_parser import TemplateParser


@dataclass
class HandlerContext:
    """The objects that all calls on the debugger ports share."""

    history: HistoryClient
    registry: ClientRegistry
    peer_finder: PeerProcessFinder = field(default_factory=PeerProcessFinder)
    quota: MemoryQuota = field(default_factory=MemoryQuota)
    template_parser: TemplateParser = field(default_factory=TemplateParser)
    # One thread, so that a cluster's graphs are merged sequentially.
    parse_executor: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "parser"))
    ports_closed: asyncio.Future[None] | None = None  # set during shutdown; done once the ports are closed

    async def run_parser[T](self, parser: Callable[[bytes], T], data: bytes) -> T:
        """Return the result of `parser` on `data`, computed outside the event loop's thread."""
        return await asyncio.get_running_loop().run_in_executor(self.parse_executor, parser, data)

    async def wait_for_capacity(self, client: ClientSession | None) -> None:
        """Wait until history's backlog is below its limit, unless `client` is suspended.

        `client` is None for a stream that is not identified yet.
        """
        registry = self.registry
        await self.history.wait_for_capacity(
            unless=lambda: registry.stopping or (client.is_suspended if client else registry.is_store_stalled)
        )
