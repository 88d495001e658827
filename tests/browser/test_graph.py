"""The node list, the graph explorer and the source view."""

import re

from playwright.sync_api import expect

from tests.browser import stores
from tests.browser.dashboard import (
    click_button,
    find_by_role,
    find_health_pill,
    get_relative_position,
    select_option,
)


def test_scope_breakpoint_applies_to_descendants(open_recording):
    dashboard = open_recording("model")
    expect(dashboard.nodes.get_by_role("treeitem")).to_have_text(
        [re.compile(f"^{name}") for name in ("CPU:0", "dense", "loss", "x", "GPU:0", "gradients")]
    )
    click_button(dashboard.nodes, "Expand dense")
    dashboard.find_breakpoint("dense").check()
    expect(dashboard.find_breakpoint("dense/Exp")).to_be_checked()
    dashboard.find_breakpoint("dense/Exp").uncheck()
    expect(dashboard.find_breakpoint("dense")).to_be_checked(indeterminate=True)
    expect(dashboard.find_breakpoint("dense")).to_have_css("border-color", "rgb(255, 141, 0)")
    expect(dashboard.page).to_have_url(re.compile("listed="))
    dashboard.page.reload()
    expect(dashboard.find_breakpoint("dense/MatMul")).to_be_checked()
    expect(dashboard.find_breakpoint("dense/Exp")).not_to_be_checked()


def test_node_filter_matches_regex_on_name_or_op_type(open_recording):
    dashboard = open_recording("model")
    names = dashboard.nodes.locator(".tree-row.node .link")
    field = find_by_role(dashboard.nodes, "textbox", "Filter nodes")
    field.fill("^loss/(log|mean)$")
    expect(names).to_have_text(["Log", "Mean"])
    select_option(dashboard.nodes, "Filter by", "op type")
    field.fill("MatMul")
    expect(names).to_have_text(["MatMul", "kernel_grad"])
    field.fill("(")
    expect(dashboard.nodes.get_by_role("alert")).to_contain_text("is not a regular expression")


def test_series_is_collapsed_and_expands_to_reveal_node(open_recording):
    dashboard = open_recording("value_kinds")
    expect(dashboard.nodes.get_by_role("treeitem").nth(4)).to_have_accessible_name("block_2")
    expect(find_health_pill(dashboard.find_box("block_0 … block_499"))).to_have_accessible_name(
        "Health: 1 NaN, 1 positive"
    )
    find_by_role(dashboard.nodes, "textbox", "Filter nodes").fill("block_321/")
    click_button(dashboard.nodes, "add")
    expect(dashboard.find_box("block_321/add")).to_be_in_viewport(ratio=1)
    expect(dashboard.find_box("block_321/add")).to_contain_text("Add[2]")
    click_button(dashboard.graph, "Collapse all")
    expect(dashboard.find_box("block_0 … block_499")).to_be_in_viewport()


def test_graph_supports_collapse_pan_zoom_minimap_and_device_filter(open_recording):
    dashboard = open_recording("model")
    click_button(dashboard.graph, "Expand dense")
    expect(dashboard.find_box("dense/Exp")).to_contain_text("[8,12]")
    click_button(dashboard.graph, "Collapse dense")
    expect(dashboard.find_box("dense/Exp")).to_have_count(0)
    viewport, minimap = dashboard.graph.locator(".viewport"), find_by_role(dashboard.graph, "img", "Minimap")
    for move_camera in (
        lambda: viewport.drag_to(
            viewport, source_position={"x": 60, "y": 200}, target_position={"x": 90, "y": 120}
        ),
        lambda: dashboard.page.mouse.wheel(0, -300),
        lambda: minimap.click(position=get_relative_position(minimap, 0.1, 0.9)),
        lambda: dashboard.page.keyboard.press("f"),
    ):
        previous_style = dashboard.get_camera_style()
        move_camera()
        expect(dashboard.graph.locator(".graph-canvas")).not_to_have_attribute("style", previous_style)
    select_option(dashboard.graph, "Device", "GPU:0")
    expect(dashboard.find_box("gradients/Log_grad")).to_be_visible()
    expect(dashboard.find_box("x")).to_have_count(0)


def test_context_menu_sets_breakpoint_and_continues_to_node(open_recording):
    dashboard = open_recording("model", run=3)
    dashboard.click_menu_item(dashboard.find_box("x"), "Set breakpoint")
    expect(dashboard.find_breakpoint("x")).to_be_checked()
    dashboard.click_menu_item(dashboard.find_box("x"), "Continue to")
    expect(dashboard.current_row).to_have_accessible_name("x:0")
    expect(dashboard.run_field).to_have_value("4")


def test_scope_statistics_reports_and_executed_nodes_follow_cursor(open_recording):
    dashboard = open_recording("model", run=4)
    weights = f"±{stores.compute_model_values(4)['dense/kernel'].std():.2g}"
    expect(dashboard.find_box("dense")).to_contain_text(re.compile(f"w {weights}a ±.*g ±.*sparsity 0.04"))
    expect(dashboard.find_box("gradients")).not_to_have_class(re.compile("not-executed"))
    dashboard.find_box("dense").click()
    scope = find_by_role(dashboard.page, "article", "Scope dense")
    expect(scope.get_by_role("row", name="weights").get_by_role("cell")).to_have_text(
        ["0", "1", "0.083", "0.28", ""]
    )
    expect(find_by_role(scope, "img", "Series sparsity")).to_be_visible()
    dashboard.click_button("Next run")
    expect(dashboard.find_box("dense")).to_contain_text("sparsity 0.05")
    expect(scope.get_by_role("row", name="gradients")).to_have_count(0)
    expect(dashboard.find_box("gradients")).to_have_class(re.compile("not-executed"))


def test_gradient_node_links_to_forward_op_and_source_line(open_recording):
    dashboard = open_recording("model", node="gradients/Log_grad")
    expect(dashboard.selected_node).to_contain_text("train.py:7")
    click_button(dashboard.selected_node, "loss/Log")
    expect(dashboard.selected_node).to_contain_text("Gradientsgradients/Log_grad")


def test_fused_and_removed_nodes_show_optimizer_config(open_recording):
    dashboard = open_recording("model", node="dense/MatMul")
    expect(dashboard.selected_node).to_contain_text(
        re.compile("fused.*disable_meta_optimizer = True", re.DOTALL)
    )
    click_button(dashboard.nodes, "1 node did not run")
    click_button(dashboard.page.get_by_role("dialog"), "gone")
    expect(dashboard.selected_node).to_contain_text(
        re.compile("No run has this node.*ConfigProto.*train.py:2", re.DOTALL)
    )


def test_source_view_maps_lines_to_ops_and_ops_to_stacks(open_recording):
    dashboard = open_recording("model", tab="source", run=3)
    expect(dashboard.find_line(7)).to_contain_text("# <script>alert(1)</script>")
    click_button(dashboard.source, "2 ops on line 7")
    click_button(find_by_role(dashboard.source, "region", "Ops of line 7"), "loss/Log")
    expect(find_by_role(dashboard.source, "region", "Stack")).to_contain_text(
        "train.py:7 modeltrain.py:10 <module>1 library frame"
    )
    dashboard.find_breakpoint("line 3").check()
    expect(dashboard.find_breakpoint("dense")).to_be_checked(indeterminate=True)
    dashboard.click_menu_item(dashboard.find_line(8), "Continue to")
    expect(dashboard.find_line(8)).to_have_attribute("aria-current", "true")
    expect(dashboard.run_field).to_have_value("4")
