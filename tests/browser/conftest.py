"""Fixtures that provide a browser, a replay server and dashboard tabs."""

import sys
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.browser import stores
from tests.browser.chromium import VIEWPORT, launch_chromium, serve_replay
from tests.browser.dashboard import Dashboard
from tests.support.clients import ForkServer

expect.set_options(timeout=20_000)


@pytest.fixture(scope="session")
def browser():
    """Yield one Chromium browser for the test session."""
    with launch_chromium() as chromium_browser:
        yield chromium_browser


@pytest.fixture(scope="session")
def stock_clients():
    """Yield a fork server that starts stock TensorFlow clients."""
    with ForkServer(sys.executable) as server:
        yield server


@pytest.fixture
def open_dashboard(browser):
    """Yield a function that opens a tab.

    Teardown checks that no tab threw an error, ran an injected script, or contacted another host.
    """
    errors = []
    with browser.new_context(viewport=VIEWPORT, permissions=["clipboard-read", "clipboard-write"]) as context:

        def open_tab(url, **view):
            page = context.new_page()
            allowed_hosts = (urlsplit(url).netloc, "")
            page.on("pageerror", errors.append)
            page.on("dialog", errors.append)
            page.on(
                "request",
                lambda request: urlsplit(request.url).netloc in allowed_hosts or errors.append(request.url),
            )
            return Dashboard(page).open_view(url, **view)

        yield open_tab
    assert not errors


@pytest.fixture(scope="session")
def replay_server(tmp_path_factory):
    """Yield the URL of a replay of the sample recordings, and their IDs by name."""
    store = tmp_path_factory.mktemp("replay") / "store"
    recording_ids = stores.write_sample_recordings(store)
    with serve_replay(store) as url:
        yield url, recording_ids


@pytest.fixture
def open_recording(open_dashboard, replay_server):
    """Return a function that opens a sample recording by name."""
    url, recording_ids = replay_server
    return lambda name, **view: open_dashboard(url, recording=recording_ids[name], **view)
