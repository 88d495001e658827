"""The page reports client connections, disconnections and a full disk."""

import re
import textwrap

from playwright.sync_api import expect

from tests.browser import programs
from tests.browser.dashboard import click_button, find_by_role, find_health_pill
from tests.support.broker import TIMEOUT_SECONDS, Broker
from tests.support.clients import ClientProgram
from tests.support.namespaces import Machine, require_namespaces

_STARTUP_TIMEOUT_MS = TIMEOUT_SECONDS * 1000


def test_status_tracks_client_connection_and_disconnection(open_dashboard, tmp_path, stock_clients):
    with Broker(tmp_path) as broker:
        dashboard = open_dashboard(broker.url)
        expect(dashboard.find_text("No client has connected yet")).to_be_visible()
        expect(dashboard.page.locator(".snippet", has_text=f'"{broker.address}"')).to_have_count(6)
        dashboard.click_button("Copy the code for tf.Session, with nothing to install")
        copied = dashboard.page.evaluate("navigator.clipboard.readText()")
        source = textwrap.dedent(programs.STOCK_PROGRAM).replace("sess = Wrapper(sess, ADDRESS)", copied)
        with stock_clients.start(tmp_path, source, "") as first:
            expect(dashboard.find_text("Connected, nothing watched")).to_be_visible(
                timeout=_STARTUP_TIMEOUT_MS
            )
            expect(dashboard.status).to_have_text("Paused before run 0 (start)")
            find_by_role(dashboard.nodes, "textbox", "Filter nodes").fill("Enter")
            dashboard.find_breakpoint("loop/Enter").check()
            dashboard.click_button("Continue")
            expect(dashboard.find_text("inter_op_parallelism_threads=1")).to_be_visible()
            dashboard.click_button("Dismiss")
            expect(dashboard.find_text("This stop is not exact")).to_have_count(0)
            click_button(dashboard.status, "Not exact")
            expect(dashboard.find_text("This stop is not exact")).to_be_visible()

            with stock_clients.start(tmp_path, programs.STOCK_PROGRAM, broker.address):
                expect(dashboard.find_text("Another client is paused")).to_be_visible(
                    timeout=_STARTUP_TIMEOUT_MS
                )
                first.kill()
                expect(dashboard.status).to_have_text("Gone: the client disconnected unexpectedly")
                expect(find_by_role(dashboard.page, "button", "Step")).to_be_disabled()
                dashboard.click_button("Show it")
                expect(dashboard.status).to_contain_text("Paused")
                expect(
                    find_by_role(dashboard.page, "combobox", "Recording").get_by_role("option")
                ).to_have_text([re.compile("paused$"), re.compile("gone$")])


def test_torch_client_shows_modules_and_resumes_health_only_on_full_disk(open_dashboard, tmp_path):
    require_namespaces()
    disk = tmp_path / "disk"
    disk.mkdir()
    with Machine() as machine:
        machine.run_as_root(f"mount -t tmpfs -o size=200m store {disk}")
        command_prefix = [argument for argument in machine.prefix if argument != "--net"]
        with (
            Broker(disk, prefix=command_prefix) as broker,
            ClientProgram(tmp_path, programs.TORCH_PROGRAM, broker.address),
        ):
            dashboard = open_dashboard(broker.url)
            # The probe sends the model's parameters before its first pause, so the graph is already shown.
            expect(dashboard.find_text("Connected, nothing watched")).to_be_visible(
                timeout=_STARTUP_TIMEOUT_MS
            )
            expect(dashboard.find_box("head")).to_be_visible()
            dashboard.click_button("Watch all values")
            dashboard.click_button("Step")
            expect(dashboard.current_row).to_contain_text("float32[4, 8]")
            dashboard.click_button("Continue until…")
            find_by_role(dashboard.page, "textbox", "Number of runs").fill("3")
            dashboard.page.keyboard.press("Enter")
            expect(dashboard.status).to_contain_text("Paused before run 3")
            dashboard.click_button("Collapse all")
            for name in ("body/0", "body/1", "body/2"):
                expect(dashboard.find_box(name)).to_contain_text(re.compile("w ±.*a ±.*g ±"))
                expect(find_health_pill(dashboard.find_box(name))).to_have_accessible_name(
                    re.compile("positive")
                )
            click_button(dashboard.graph, "Expand body/0")
            scope = dashboard.find_box("body/0/<script>alert(1)")
            expect(scope).to_contain_text(re.compile(r"<script>alert\(1\).*openness 0\.\d+"))
            latest_text = scope.inner_text()
            dashboard.click_button("Previous run")
            expect(scope).not_to_have_text(latest_text, use_inner_text=True)

            machine.run_as_root(f"fallocate -l 170m {disk}/filler")
            dashboard.click_button("Continue")
            expect(dashboard.status).to_contain_text("(disk nearly full)")
            expect(dashboard.find_text("is nearly full, so clients pause")).to_be_visible()
            dashboard.click_button("Keep health only")
            expect(dashboard.status).to_contain_text("Running")
            # The client stopped at an arbitrary tensor, and the table scrolled to it.
            find_by_role(dashboard.page, "textbox", "Find tensors").fill("x:0")
            expect(dashboard.find_row("x:0")).to_contain_text("not kept")
            machine.run_as_root(f"rm {disk}/filler")
            dashboard.click_button("Keep values again")
            expect(dashboard.find_row("x:0")).not_to_contain_text("not kept")


def test_demo_explain_opens_origin_line(open_dashboard, tmp_path):
    with Broker(
        tmp_path, "--record", "--health", "^conv_one", "--break-on", "harm", command="demo"
    ) as broker:
        dashboard = open_dashboard(broker.url)
        expect(dashboard.status).to_contain_text("(condition harm)", timeout=_STARTUP_TIMEOUT_MS)
        expect(dashboard.find_text("conv_one")).to_contain_text("matches no")
        expect(dashboard.find_box("net/conv1")).to_contain_text("g NaN")
        expect(find_by_role(dashboard.page, "img", "Series loss")).to_be_visible()
        dashboard.click_button("Explain")
        expect(dashboard.find_text("is also non-finite, and propagated to the weight")).to_be_visible()
        origin_line = dashboard.source.locator("li[aria-current=true]")
        expect(origin_line).to_contain_text("tf.math.log(1 - probability)")
        expect(origin_line).to_be_in_viewport()
        expect(dashboard.graph.locator(".box.highlighted.selected")).to_contain_text("Log")
        expect(dashboard.graph.locator(".box.highlighted.selected")).to_be_in_viewport(ratio=1)
