"""Run control of TensorFlow's stock wrapper. All tests share one client, which is paused at each start."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser import programs
from tests.browser.dashboard import click_button, find_by_role, select_option, submit_text
from tests.browser.proxy import PATH_PREFIX, ReverseProxy
from tests.support.broker import Broker, wait_until


@pytest.fixture(scope="module")
def session(tmp_path_factory, stock_clients):
    directory = tmp_path_factory.mktemp("live")
    with (
        Broker(directory) as broker,
        stock_clients.start(directory, programs.STOCK_PROGRAM, broker.address) as program,
    ):
        debugger = broker.connect()
        debugger.wait(timeout=120)
        yield broker, debugger, program


@pytest.fixture
def broker(session):
    """Return the broker with no watches, and its client paused before a run of the first of `FEEDS`."""
    broker, debugger, _ = session
    debugger.clear("")
    debugger.pause()
    stop = debugger.wait(timeout=60)
    stop.resume(runs=len(programs.FEEDS) - stop.run % len(programs.FEEDS))
    broker.run = debugger.wait(timeout=60).run
    return broker


def test_client_stops_at_breakpoint_step_and_target_node(open_dashboard, broker):
    dashboard = open_dashboard(broker.url)
    click_button(dashboard.nodes, "Expand layer")
    dashboard.find_breakpoint("layer/negated").check()
    click_button(dashboard.nodes, "Watch loss")
    dashboard.click_button("Continue")
    expect(dashboard.status).to_have_text(f"Paused in run {broker.run} (breakpoint)layer/negated:0")
    expect(dashboard.current_row).to_contain_text("float32[4][-1, -2, -3, -4]")
    expect(dashboard.find_box("layer/negated")).to_have_class(re.compile("current"))
    expect(find_by_role(dashboard.find_card("layer/negated:0"), "img", "Line chart")).to_be_visible()

    dashboard.page.keyboard.press("s")
    expect(dashboard.status).to_have_text(f"Paused in run {broker.run} (step)loss:0")
    expect(dashboard.find_card("loss:0").locator("output")).to_have_text("10.0")
    dashboard.click_button("Step back")
    expect(dashboard.current_row).to_have_accessible_name("layer/negated:0")
    dashboard.click_button("Latest")

    dashboard.find_breakpoint("layer/negated").uncheck()
    dashboard.click_menu_item(dashboard.find_box("x"), "Continue to")
    expect(dashboard.status).to_contain_text(re.compile(rf"run {broker.run + 1} .*x:0"))
    dashboard.select_tab("Source")
    dashboard.click_menu_item(dashboard.find_line_containing('name="restored"'), "Continue to")
    expect(dashboard.status).to_contain_text(re.compile("run .*layer/restored:0"))
    dashboard.find_line_containing('name="negated"').get_by_role("checkbox").check()
    dashboard.click_button("Continue")
    expect(dashboard.status).to_contain_text("(breakpoint)layer/negated:0")
    dashboard.select_tab("Runs")
    expect(find_by_role(dashboard.page, "table", "Session runs")).to_contain_text(
        re.compile("x:0.*loss:0.*CPU:0")
    )


def test_continue_dialog_resumes_for_run_count_or_until_condition(open_dashboard, broker):
    dashboard = open_dashboard(broker.url)
    dialog, run = find_by_role(dashboard.page, "dialog", "Continue"), broker.run + 2

    def open_dialog():
        expect(find_by_role(dashboard.page, "button", "Continue until…")).to_be_enabled()
        dashboard.page.keyboard.press("u")

    open_dialog()
    submit_text(dialog, "Number of runs", "two")
    expect(dialog.get_by_role("alert")).to_contain_text("a positive integer")
    submit_text(dialog, "Number of runs", "2")
    expect(dashboard.status).to_have_text(f"Paused before run {run} (run reached)")
    open_dialog()
    expect(find_by_role(dialog, "combobox", "Condition").get_by_role("option")).to_have_count(14)
    select_option(dialog, "Condition", "max >")
    submit_text(dialog, "Threshold", "big")
    expect(dialog.get_by_role("alert")).to_contain_text("big")

    run -= 1
    for condition, threshold, feed in [
        ("max<", "0", "low"),
        ("min>", "10", "constant"),
        ("inf", "", "inf"),
        ("nan", "", "nan"),
        ("max>", "100", "high"),
        ("min<", "-100", "low"),
        ("range<", "1", "constant"),
        ("bad", "", "inf"),
        ("mean>", "60", "high"),
        ("mean<", "-60", "low"),
        ("std<", "0.5", "constant"),
        ("range>", "300", "high"),
        ("std>", "100", "low"),
    ]:
        find_by_role(dialog, "combobox", "Condition").select_option(condition)
        if threshold:
            find_by_role(dialog, "textbox", "Threshold").fill(threshold)
        submit_text(dialog, "Tensors to test", "^x")
        run += (list(programs.FEEDS).index(feed) - run - 1) % len(programs.FEEDS) + 1
        expect(dashboard.status).to_have_text(
            f"Paused in run {run} (condition {condition}{threshold} in ^x)x:0"
        )
        expect(dashboard.run_field).to_have_value(str(run))
        open_dialog()
    find_by_role(dialog, "combobox", "Condition").select_option("harm")
    click_button(dialog, "Continue")
    expect(dashboard.status).to_have_text(f"Paused after run {run + 2} (condition harm)")


def test_cards_update_until_client_is_paused_or_detached(open_dashboard, broker, session):
    dashboard = open_dashboard(broker.url, cards=[{"tensor": "later:0"}])
    card = dashboard.find_card("later:0")
    click_button(dashboard.nodes, "Watch later")
    dashboard.click_button("Continue")
    expect(dashboard.status).to_contain_text("Running, run")
    for _ in range(2):
        expect(card.locator("output")).not_to_have_text(card.locator("output").inner_text())
    dashboard.click_button("Pause")
    expect(dashboard.status).to_contain_text("(requested)")

    submit_text(dashboard.page, "Add a condition", "sometimes")
    expect(find_by_role(dashboard.page, "region", "Conditions").get_by_role("alert")).to_contain_text(
        "sometimes"
    )
    submit_text(dashboard.page, "Add a condition", " NaN in ^loss")
    dashboard.click_button("Remove nan in ^loss")
    dashboard.find_breakpoint("loss").check()
    dashboard.click_button("Detach")
    program = session[2]
    program.wait_for_output("ran", program.output.count("ran") + 3)
    expect(dashboard.status).to_contain_text("Detached")


def test_policy_change_during_run_is_shown_as_pending(open_dashboard, broker, session):
    dashboard, hold_file = open_dashboard(broker.url), broker.store.parent / "hold"
    hold_file.touch()
    dashboard.click_button("Continue")
    session[2].wait_for_output("held")
    dashboard.find_breakpoint("loss").check()
    expect(dashboard.status).to_contain_text("Pending until next run")
    hold_file.unlink()
    expect(dashboard.status).to_have_text(f"Paused in run {broker.run + 1} (breakpoint)loss:0")


def test_tabs_share_state_survive_reload_and_do_not_block_client(open_dashboard, broker, session):
    first, second = open_dashboard(broker.url), open_dashboard(broker.url)
    first.find_breakpoint("loss").check()
    expect(second.find_breakpoint("loss")).to_be_checked()
    second.click_button("Continue")
    expect(first.current_row).to_have_accessible_name("loss:0")
    click_button(first.find_card("loss:0"), "Pin this card")
    first.click_button("Step")
    expect(second.status).to_have_text(f"Paused in run {broker.run + 1} (step)loss:0")
    expect(first.page).to_have_url(re.compile("cards="))
    first.page.reload()
    expect(first.find_card("loss:0").locator("output")).to_have_text("406.0")
    expect(first.status).to_have_text(second.status.inner_text(), use_inner_text=True)

    first.find_breakpoint("loss").uncheck()
    click_button(first.nodes, "Watch x")
    first.click_button("Continue")
    expect(second.status).to_contain_text("Running")
    for dashboard in (first, second):
        dashboard.page.close()
    session[2].wait_for_output("ran", session[2].output.count("ran") + 10)


def test_page_reports_lost_connection_and_reconnects_behind_proxy(open_dashboard, broker, session):
    with ReverseProxy(broker) as proxy:
        proxy.forwards_upgrade = False
        dashboard = open_dashboard(proxy.url)
        expect(dashboard.page.get_by_role("alert")).to_contain_text("its WebSocket does not open")
        proxy.forwards_upgrade = True
        dashboard.find_breakpoint("loss").check()
        dashboard.click_button("Continue")
        expect(dashboard.find_card("loss:0").locator("output")).to_have_text("10.0")
        expect(dashboard.find_box("layer")).to_be_visible()

        proxy.disconnect_clients()
        expect(dashboard.find_text("The connection to the broker is lost")).to_be_visible()
        expect(find_by_role(dashboard.page, "button", "Step")).to_be_disabled()
        session[1].wait(timeout=60).resume()
        wait_until(lambda: session[1].wait(timeout=60).run > broker.run, "the next stop")
        proxy.is_disconnected = False
        expect(dashboard.find_card("loss:0").locator("output")).to_have_text("406.0")
        expect(dashboard.find_text("The connection to the broker is lost")).to_have_count(0)
        assert f"{PATH_PREFIX}/#" in dashboard.page.url
        assert proxy.unprefixed_requests == []
