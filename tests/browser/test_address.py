"""What the user has chosen outlives a reload, Back, a shared link, and a change of theme or rank."""

import re

import pytest
from browsing import FRAME, TABS, choose, is_open, open_report, show, timeline_of
from built_traces import write_job
from playwright.sync_api import expect

pytestmark = pytest.mark.slow


def test_the_address_holds_the_view(chromium, page, open_either):
    write_job("log/a"), write_job("log/b")
    view = open_either("log")
    choose(view, "Capture", "a")
    choose(view, "Rank", "0")
    show(view, "Timeline")
    view.get_by_label("Find events").fill("aten::mm")
    view.get_by_label("Zoom in").click(click_count=2)
    expect(timeline_of(view)[1]).to_contain_text("Showing 75 ms from 113 ms. 6 events match")
    expect(page).to_have_url(re.compile("zoom=112.*187"))

    def is_the_same(view):
        is_open(view, "Timeline")
        expect(view.get_by_label("Capture")).to_have_value("a")
        expect(timeline_of(view)[1]).to_contain_text("Showing 75 ms from 113 ms. 6 events match")

    colleague = chromium.new_page()
    colleague.goto(page.url)
    is_the_same(colleague if view is page else colleague.frame_locator(FRAME))
    colleague.close()
    page.reload()
    is_the_same(view)
    expect(view.get_by_label("Rank", exact=True)).to_have_value("0")
    show(view, "Operators")
    page.go_back()
    is_the_same(view)

    light = view.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
    view.get_by_label("Switch between light and dark").click()
    expect(view.locator("body")).not_to_have_css("background-color", light)
    page.reload()
    is_the_same(view)
    expect(view.locator("html")).to_have_attribute("data-theme", "dark")
    view.get_by_label("Rank", exact=True).focus()
    page.keyboard.press("ArrowDown")
    expect(page).to_have_url(re.compile("rank=1"))
    is_the_same(view)
    expect(view.get_by_label("Rank", exact=True)).to_be_focused()


def test_a_damaged_address_gives_the_usual_view(page):
    open_report(page, write_job("job"))
    for tab in TABS:
        page.goto(
            f"{page.url.partition('#')[0]}#tab={tab}&rank=x&zoom=9,1&event=7,x&fixes=99&grouping=toString&scroll=-5&%"
        )
        is_open(page, tab)


def test_a_rank_that_is_not_there_is_not_replaced_by_another(page):
    write_job("log/a"), write_job("log/b", ranks=3)
    open_report(page, "log")
    page.goto(f"{page.url.partition('#')[0]}#capture=b&tab=Operators&rank=9")
    expect(page.get_by_role("alert")).to_contain_text("Rank 9 is not in this capture")
    page.get_by_text("Open a rank that is").click()
    choose(page, "Rank", "2")
    choose(page, "Capture", "a")
    expect(page.get_by_role("heading", name="Operators of rank 1")).to_be_visible()
