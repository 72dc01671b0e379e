"""Filters, orders, charts and the address."""

import pytest
from playwright.sync_api import expect

from tests.support.reports import run, scored, variant

ROWS = "#grid tbody th"


@pytest.fixture
def report():
    return run(
        scored("a", precision="fp16", relative_error=0.001, recommended=True, score=0.97),
        scored("a", relative_error=0.2, score=0.965),
        scored("b-fp16", relative_error=0.1, score=0.9),
        variant("c", precision="int8", status="failed", error="It overflows in fp16."),
    )


def test_a_precision_matches_only_that_precision_and_errors_are_searched_when_asked(show, report):
    page = show(report)
    for text, models in {
        "fp16": ["a"],
        "b-fp16": ["b-fp16"],
        "int8 error: in FP16": ["c"],
        "over": [],
    }.items():
        page.fill("#filter", text)
        expect(page.locator(ROWS)).to_have_text(models)
    page.click("#clear")
    expect(page.locator(".cell")).to_have_count(4)


def test_a_tile_shows_as_many_as_it_says_whatever_the_filter(show, report):
    page = show(report)
    assert page.locator(".tile b").all_inner_texts() == ["3", "1", "1"]
    for tile in page.locator(".tile").all():
        page.fill("#filter", "b-")
        tile.click()
        expect(page.locator(".cell")).to_have_count(int(tile.locator("b").inner_text()))


def test_an_order_holds_for_all_columns_after_a_heading_was_clicked(show, report):
    page = show(report)
    page.get_by_role("button", name="cpu fp16").press("Enter")
    expect(page.locator(ROWS)).to_have_text(["a", "b-fp16", "c"])
    expect(page.get_by_role("button", name="cpu fp16")).to_be_focused()
    page.select_option("#sort", label="Problems first")
    expect(page.locator(ROWS)).to_have_text(["c", "a", "b-fp16"])
    page.select_option("#sort", "drop")
    expect(page.locator(ROWS)).to_have_text(["b-fp16", "a", "c"])


def test_the_address_gives_a_colleague_the_same_view(show, report):
    page = show(report)
    page.fill("#filter", "int8")
    page.select_option("#status", "validated")
    page.get_by_role("button", name="cpu int8").click()
    page.locator(".cell").last.click()
    address = page.url
    assert address.endswith("&variant=b-fp16/cpu/int8")
    page.goto("about:blank")
    page.goto(address)
    expect(page.locator("dialog h2")).to_contain_text("b-fp16/cpu/int8")
    expect(page.locator(ROWS)).to_have_text(["a", "b-fp16"])
    expect(page.locator("[aria-sort]")).to_have_text("cpu int8")
    assert [page.input_value(each) for each in ("#filter", "#status", "#sort")] == [
        "int8",
        "validated",
        "error",
    ]


def test_back_undoes_one_step_and_a_typed_word_is_one(show, report):
    page = show(report)
    page.locator("#filter").press_sequentially("fp16")
    page.locator(".cell").press("Enter")
    expect(page.locator("dialog")).to_be_visible()
    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()
    expect(page.locator(".cell")).to_be_focused()
    page.go_back()
    expect(page.locator("#filter")).to_have_value("")
    expect(page.locator(".cell")).to_have_count(4)


@pytest.mark.parametrize("way", ["Escape", "Close", "backdrop"])
def test_closing_the_dialog_takes_it_out_of_the_address(show, report, way):
    page = show(report)
    page.goto(f"{page.url}#variant=gone/cpu/fp32&sort=nonsense&__proto__=1")
    page.reload()
    expect(page.locator("dialog")).to_contain_text("It is not in this run.")
    if way == "Escape":
        page.keyboard.press(way)
    elif way == "Close":
        page.get_by_role("button", name=way).click()
    else:
        page.mouse.click(2, 2)
    page.wait_for_url(lambda url: "variant" not in url)
    expect(page.locator("dialog")).to_be_hidden()
    expect(page.locator(".cell")).to_have_count(4)


def test_where_points_overlap_the_reader_chooses(show):
    page = show(
        run(variant("under"), variant("over", relative_error=0.0101), variant("apart", relative_error=0.5))
    )
    under, _, apart = page.locator("#by-size circle").all()
    under.click(force=True)
    expect(page.locator("dialog")).to_be_hidden()
    expect(page.locator("#by-size .choices a")).to_have_count(2)
    page.locator("#by-size .choices").get_by_text("under").click()
    expect(page.locator("dialog h2")).to_contain_text("under/cpu/fp32")
    page.go_back()
    apart.click()
    expect(page.locator("dialog h2")).to_contain_text("apart/cpu/fp32")
