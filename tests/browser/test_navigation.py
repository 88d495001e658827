"""The time cursor, explain, diff, URL state and themes in a replay."""

import re

from playwright.sync_api import expect

from tests.browser import stores
from tests.browser.dashboard import (
    click_button,
    find_by_role,
    find_health_pill,
    get_relative_position,
    submit_text,
)


def test_all_panes_follow_cursor(open_recording):
    dashboard = open_recording("model", cards=[{"tensor": "loss/Mean:0"}])
    expect(dashboard.find_card("loss/Mean:0").locator("output")).to_have_text("-inf")
    dashboard.run_slider.hover(
        position=get_relative_position(dashboard.run_slider, 32.5 / stores.RUN_COUNT, 0.3)
    )
    expect(dashboard.tooltip).to_have_text("Run 32: NaN, -inf")
    dashboard.run_slider.drag_to(
        dashboard.run_slider,
        target_position=get_relative_position(dashboard.run_slider, 7.5 / stores.RUN_COUNT, 0.3),
    )
    expect(dashboard.run_field).to_have_value("7")
    loss = str(stores.compute_model_values(7)["loss/Mean"])
    expect(dashboard.find_card("loss/Mean:0").locator("output")).to_have_text(loss)
    expect(dashboard.find_row("loss/Mean:0")).to_contain_text(f"78float32scalar{loss}")
    expect(find_health_pill(dashboard.find_box("loss"))).not_to_have_accessible_name(re.compile("inf"))

    for _ in range(4):
        dashboard.page.keyboard.press(",")
    expect(dashboard.current_row).to_have_accessible_name("loss/Log:0")
    expect(dashboard.current_row).to_have_css("color", "rgb(196, 42, 39)")
    expect(dashboard.find_box("loss/Log")).to_have_class(re.compile("current"))
    expect(dashboard.find_row("loss/Mean:0")).to_have_class(re.compile("stale"))
    expect(dashboard.find_card("loss/Mean:0")).to_contain_text("from run 6")
    dashboard.select_tab("Source")
    expect(dashboard.find_line(7)).to_have_attribute("aria-current", "true")
    dashboard.click_button("Step back")
    expect(dashboard.find_line(3)).to_have_attribute("aria-current", "true")
    dashboard.click_button("Latest")
    expect(dashboard.run_field).to_have_value(str(stores.RUN_COUNT - 1))


def test_seek_stops_at_breakpoints_and_conditions_in_both_directions(open_recording):
    dashboard = open_recording("model", run=10)
    dashboard.click_button("Continue forward")
    expect(dashboard.find_text("No later entry has a breakpoint")).to_be_visible()
    dashboard.find_breakpoint("x").check()
    for button, run in [("Continue back", "10"), ("Continue back", "9"), ("Continue forward", "10")]:
        dashboard.click_button(button)
        expect(dashboard.current_row).to_have_accessible_name("x:0")
        expect(dashboard.run_field).to_have_value(run)
    submit_text(dashboard.page, "Condition to search for", "inf")
    expect(dashboard.current_row).to_have_accessible_name("loss/Log:0")
    expect(dashboard.run_field).to_have_value(str(stores.FIRST_NON_FINITE_RUN))
    find_by_role(dashboard.page, "textbox", "Condition to search for").fill("max < 50 in ^x")
    dashboard.click_button("Continue back")
    expect(dashboard.run_field).to_have_value("15")
    submit_text(dashboard.page, "Condition to search for", "maximum")
    expect(dashboard.find_text("unknown condition 'maximum'")).to_be_visible()


def test_runs_table_counts_run_kinds_up_to_cursor(open_recording):
    dashboard = open_recording("model", tab="runs", run=15)
    cells = find_by_role(dashboard.page, "table", "Session runs").get_by_role("cell")
    expect(cells).to_have_text(
        ["x:0", "loss/Mean:0", "train", "CPU:0, GPU:0", "14", "x:0", "loss/Mean:0", "none", "CPU:0", "2"]
    )


def test_explain_opens_finding_and_highlights_path(open_recording):
    dashboard = open_recording("model")
    expect(dashboard.page.get_by_role("alert")).to_contain_text(re.compile(r"Run 30:.*train\.py:7"))
    dashboard.click_button("Explain")
    panel = find_by_role(dashboard.page, "article", "Explanation")
    expect(panel).to_contain_text("Log(0) = -inf at [3, 7]")
    expect(find_by_role(panel, "img", "Lead-up")).to_be_visible()
    expect(dashboard.find_line(7)).to_have_attribute("aria-current", "true")
    expect(dashboard.run_field).to_have_value(str(stores.FIRST_NON_FINITE_RUN))
    for name in ("loss/Log", "loss/Mean"):
        expect(dashboard.find_box(name)).to_have_class(re.compile(r"\bhighlighted\b"))
        expect(dashboard.find_box(name)).to_be_in_viewport()
    expect(dashboard.graph.locator(".edge.highlighted")).to_have_count(1)
    click_button(panel, "[3, 7]")
    expect(dashboard.find_card("loss/Log:0").locator("td[aria-current=true]")).to_have_text("-inf")


def test_comparison_shows_recordings_side_by_side(open_recording):
    dashboard = open_recording("model")
    dashboard.click_button("Compare")
    verdict = find_by_role(dashboard.page, "status", "Result of the comparison")
    expect(verdict).to_contain_text("dense/Exp:0 in run 5")
    expect(dashboard.find_text("20 runs only in A")).to_be_visible()
    expect(find_by_role(dashboard.page, "img", "Error of dense/Exp:0 over runs")).to_be_visible()
    submit_text(dashboard.page, "Slice", "0, 0")
    left_value, right_value = (
        stores.compute_model_values(5, drift)["dense/Exp"][0, 0] for drift in (0, 0.01)
    )
    for name, value in {
        "Side A": left_value,
        "Side B": right_value,
        "Difference": float(left_value) - float(right_value),
    }.items():
        expect(find_by_role(dashboard.page, "article", name).locator("output")).to_have_text(str(value))
    submit_text(dashboard.page, "Relative tolerance", "much")
    expect(dashboard.page.get_by_role("alert")).to_contain_text("rtol must be a number")
    submit_text(dashboard.page, "Relative tolerance", "")
    find_by_role(dashboard.page, "article", "Side B").get_by_role("button", name="train.py:3").click()
    expect(dashboard.find_line(3)).to_have_attribute("aria-current", "true")
    expect(find_by_role(dashboard.page, "combobox", "Recording").locator(":checked")).to_contain_text(
        "drifting.py"
    )


def test_url_restores_recording_selection_and_cursor(open_dashboard, replay_server):
    url, recording_ids = replay_server
    dashboard = open_dashboard(url)
    expect(dashboard.status).to_have_text("ReplayFinished")
    expect(find_by_role(dashboard.page, "button", "Step")).to_have_count(0)
    find_by_role(dashboard.page, "combobox", "Recording").select_option(recording_ids["value_kinds"])
    expect(dashboard.status).to_contain_text("Gone")
    expect(dashboard.page.get_by_role("note").first).to_contain_text(
        "A malformed event was skipped. (3 times)"
    )
    submit_text(dashboard.page, "Run", "2")
    dashboard.find_row("vector:0").click()
    submit_text(dashboard.find_card("vector:0"), "Slice", "4")
    expect(dashboard.page).to_have_url(re.compile("run=2.*slice"))
    assert "token" not in dashboard.page.url
    dashboard.page.reload()
    expect(dashboard.find_card("vector:0").locator("output")).to_have_text("6.0")
    expect(dashboard.find_row("vector:0")).to_have_attribute("aria-selected", "true")

    dashboard.open_view(url, recording="nowhere")
    expect(dashboard.page.get_by_role("alert")).to_contain_text("nowhere")


def test_page_fits_viewport_switches_theme_and_lists_shortcuts(open_recording):
    dashboard = open_recording("model", tensor="x:0")
    expect(find_by_role(dashboard.find_card("x:0"), "img", "Heat map")).to_be_visible()
    root = dashboard.page.locator("html")
    assert root.evaluate("e => [e.scrollWidth, e.scrollHeight]") == [1280, 800]
    expect(find_by_role(dashboard.page, "list", "Health legend")).to_be_in_viewport(ratio=1)
    expect(root).to_have_css("background-color", "rgb(255, 255, 255)")
    dashboard.page.emulate_media(color_scheme="dark")
    expect(root).to_have_css("background-color", "rgb(23, 25, 29)")
    dashboard.page.keyboard.press("t")
    expect(root).to_have_css("background-color", "rgb(255, 255, 255)")
    dashboard.page.keyboard.press("?")
    expect(dashboard.page.get_by_role("dialog")).to_contain_text(",Step back")
