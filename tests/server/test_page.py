"""The page in headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from untuned import Pool
from untuned.errors import EngineError

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
FREEDONIA = "What is the capital of Freedonia?"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def visit(browser):
    """Opens a site's page. A script error, a policy breach or an outside request fails the test."""
    contexts, problems = [], []

    def open_page(site, view="", **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda note: "Policy" in note.text and problems.append(note.text))
        page.on("request", lambda sent: sent.url.startswith(site.url) or problems.append(sent.url))
        page.goto(f"{site.url}/{view}")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert problems == []


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def ask(page, question):
    page.get_by_role("textbox").fill(question)
    page.keyboard.press("Enter")


def answers(page):
    return page.locator(".markdown:visible")


def test_editing_a_demo_changes_a_real_answer(real, visit):
    page = visit(real)
    press(page, "Settings")
    page.get_by_label("Temperature").fill("0")
    press(page, "Save settings")
    ask(page, FREEDONIA)
    expect(answers(page)).to_contain_text("Marxburg")
    demo = page.locator(".why .demo").first
    expect(demo.locator(".score")).to_be_visible()
    demo.get_by_text(FREEDONIA).click()
    press(demo, "Edit")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Answer").fill("The capital of Freedonia is Firefly.")
    press(dialog, "Save demo")
    expect(demo).to_contain_text("edited")
    press(page, "Ask again")
    expect(answers(page)).to_contain_text("Firefly")
    page.get_by_text("Previous answer").click()
    expect(page.locator(".footer .text")).to_contain_text("Marxburg")


def test_streaming_stop_retry_and_history(site, visit):
    engine = site.engine
    engine.holds, engine.text = True, "Half an"
    page = visit(site)
    ask(page, "First?")
    expect(answers(page)).to_have_text("Half an")
    engine.jobs[0].write(0, " answer")
    expect(answers(page)).to_have_text("Half an answer")
    press(page, "Stop")
    site.until(lambda: engine.jobs[0].cancelled)
    expect(page.locator(".facts")).to_contain_text("Stopped")

    engine.holds, engine.text = False, "A whole answer."
    press(page, "Retry")
    expect(answers(page)).to_have_text("A whole answer.")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.reload()
    ask(page, "Second?")
    expect(answers(page)).to_have_text(["A whole answer."] * 2)
    assert "A whole answer." in engine.jobs[2].prompt.text
    assert "Half an" not in engine.jobs[2].prompt.text
    press(page.locator(".turn").last, "Exact prompt")
    assert page.get_by_role("region", name="Prompt").text_content() == engine.jobs[2].prompt.text
    press(page, "Close")
    press(page, "New chat")
    expect(answers(page)).to_have_count(0)


def test_a_long_answer_is_followed_until_the_user_scrolls_away(site, visit):
    site.engine.holds, site.engine.text = True, "Line.\n\n" * 60 + "Middle."
    page = visit(site)
    ask(page, "Go on?")
    expect(page.get_by_text("Middle.")).to_be_in_viewport()
    page.get_by_text("Go on?").scroll_into_view_if_needed()
    site.engine.jobs[0].write(0, "\n\nLine." * 60 + "\n\nEnd.")
    expect(page.get_by_text("End.", exact=True)).to_be_visible()
    expect(page.get_by_text("Go on?")).to_be_in_viewport()


def test_a_correction_is_saved_and_a_demo_removed(site, visit):
    page = visit(site)
    ask(page, "Who keeps the lighthouse?")
    dialog = page.get_by_role("dialog")
    for correction in ("Otto does.", "Ida does."):
        press(page, "Correct and save")
        dialog.get_by_label("Answer", exact=True).fill(correction)
        press(dialog, "Save demo")
    press(page, "Ask again")
    demo = page.locator(".why .demo", has_text="Ida does.")
    demo.locator("summary").click()
    first, second = site.engine.jobs
    assert second.sampling.seed == first.sampling.seed
    assert "Otto" not in second.prompt.text
    press(demo, "Remove")
    press(dialog, "Remove demo")
    expect(demo).to_contain_text("removed")
    assert len(Pool("own")) == 4


def test_two_methods_side_by_side(site, visit):
    page = visit(site, "#compare")
    ask(page, FREEDONIA)
    expect(answers(page)).to_have_text(["Scripted."] * 2)
    bare, fast = (page.get_by_role("region", name=name) for name in ("zero-shot", "fast"))
    expect(bare).to_contain_text("no demos")
    expect(fast.locator(".demo").first).to_contain_text("Marxburg")
    assert bare.bounding_box()["y"] == fast.bounding_box()["y"]
    assert len({job.sampling.seed for job in site.engine.jobs}) == 1


def test_browsing_searching_and_adding(site, visit):
    for number in range(20):
        Pool("own").add(f"Filler {number}?", "Yes.")
    page = visit(site, "#pool")
    expect(page.locator("#pool-count")).to_have_text("1 to 20 of 24 demos")
    press(page, "Next")
    expect(page.locator(".demo")).to_have_count(4)
    page.get_by_role("searchbox").fill("spider")
    expect(page.locator(".demo").first).to_contain_text("eight legs")

    press(page, "Add a demo")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Question").fill("Spider?")
    dialog.get_by_label("Answer").fill(" ")
    press(dialog, "Save demo")
    expect(dialog.get_by_role("alert")).to_be_visible()
    dialog.get_by_label("Answer").fill("An arachnid.")
    press(dialog, "Save demo")
    expect(page.locator(".demo").first).to_contain_text("An arachnid.")


def test_markdown_is_shown_and_html_is_only_text(site, visit):
    html = f"<img src='{site.url}/x.png' onerror='window.ran=1'><script>window.ran=1</script>"
    links = f"![picture]({site.url}/y.png) [run](javascript:window.ran=1)"
    site.engine.text = f"**Bold**\n\n- item\n\n```python\nprint('<b>')\n```\n\n{html}\n\n{links}"
    Pool("own").add(html, html + links, pinned=True)
    page = visit(site)
    ask(page, html)
    answer = answers(page)
    expect(answer).to_contain_text("[run](javascript:")
    expect(answer).to_contain_text(html)
    expect(answer.locator("strong, li, pre")).to_have_text(["Bold", "item", "print('<b>')"])
    expect(answer.locator("a")).to_have_text(["picture"])
    page.get_by_role("link", name="Pool").click()
    expect(page.locator("#pool-demos")).to_contain_text(html + links)
    expect(page.locator("main img, main script")).to_have_count(0)
    assert page.evaluate("window.ran") is None


def test_a_failure_is_shown_and_can_be_retried(site, visit):
    site.engine.error = EngineError("The engine broke.")
    page = visit(site)
    ask(page, "Hello?")
    expect(page.get_by_role("alert")).to_have_text("The engine broke.")
    site.engine.error = None
    press(page, "Retry")
    expect(page.locator(".facts")).to_contain_text("prompt tokens")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_by_keyboard_alone_with_an_api_key(scripted, visit):
    site = scripted(api_key="sesame")
    site.engine.holds = True
    page = visit(site)

    def enter(label, text):
        expect(page.get_by_role("textbox", name=label)).to_be_focused()
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.type(text + "\n")

    enter("API key", "wrong")
    expect(page.get_by_role("alert")).to_contain_text("not this server's key")
    enter("API key", "sesame")
    enter("Message", FREEDONIA)
    expect(answers(page)).to_have_text("Scripted.")
    page.keyboard.press("Escape")
    expect(page.locator(".facts")).to_contain_text("Stopped")
    for _ in range(12):
        page.keyboard.press("Shift+Tab")
        if page.evaluate("document.activeElement.textContent") == "Exact prompt":
            break
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("Marxburg")


def test_a_dark_phone_never_scrolls_sideways(site, visit):
    site.engine.text = f"{'long' * 99}\n\n```\n{'wide ' * 99}\n```\n\n{'|a' * 40}|\n{'|-' * 40}|"
    phone = {"viewport": {"width": 340, "height": 700}, "is_mobile": True, "has_touch": True}
    page = visit(site, color_scheme="dark", **phone)
    overflows = "element => element.scrollWidth > element.clientWidth"
    for view in ("Chat", "Compare"):
        page.get_by_role("link", name=view).click()
        expect(page.get_by_role("region", name=view)).to_be_visible()
        ask(page, "Why" * 99)
        expect(answers(page).last.locator("table")).to_be_visible()
        for part in (page.locator("html"), page.locator(".scroll:visible")):
            assert not part.evaluate(overflows)
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 22, 23)")
