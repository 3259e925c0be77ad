"""The page at `/`, in headless Chromium."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from load import Load
from processes import PATIENCE_SECONDS, fetch

HTML = '<img src=x onerror="document.title=1"><b>bold</b> &amp; <script>document.title=2</script>'
CHAT = "**/chat/completions"
ENDLESS = ("--regex", "(word ){100000}")
THINKING = "{% for turn in messages %}{{ turn.content }}</think>{% endfor %}<think>\n"

# How many pixels of a canvas have the colour of each state.
COUNT_PIXELS = """canvas => {
    const pen = canvas.getContext("2d");
    const pixels = new Uint32Array(pen.getImageData(0, 0, canvas.width, canvas.height).data.buffer);
    const probe = new OffscreenCanvas(1, 1).getContext("2d");
    return ["active", "cached", "free"].map(state => {
        probe.fillStyle = getComputedStyle(canvas).getPropertyValue(`--${state}`);
        probe.fillRect(0, 0, 1, 1);
        const [colour] = new Uint32Array(probe.getImageData(0, 0, 1, 1).data.buffer);
        return pixels.filter(pixel => pixel === colour).length;
    });
}"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH"
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def page(browser):
    """Fails its test if a script throws, or if the page breaks its content security policy."""
    errors = []
    with browser.new_page() as page:
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda it: "Security Policy" in it.text and errors.append(it.text))
        yield page
    assert errors == []


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_each_cache_tier_that_is_on_has_a_row(page, serve, hybrid):
    daemon = serve(hybrid, "--parallel", "2", "--state-slots", "32", "--host-cache", "64MiB")
    page.goto(daemon.url)
    cells = page.locator("#tiers td")
    expect(cells).to_have_text(["host", "0 B of 64 MiB", "0", "0 B", "0 ms", "0 B"])
    with Load(daemon.url, clients=2):
        expect(cells.nth(1)).to_have_text(re.compile("^[1-9].*iB of 64 MiB"))
        expect(cells.last).to_have_text(re.compile("^[1-9]"))


def test_the_gauges_follow_the_daemon(page, serve, hybrid):
    daemon = serve(hybrid, "--parallel", "2", "--state-slots", "32")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(daemon.url)
    expect(page.locator("#health")).to_have_text("Ready")
    expect(page.locator("#blocks .free")).to_have_text("512 free")
    expect(page.locator("#slots .free")).to_have_text("32 free")

    with Load(daemon.url, clients=6) as load:
        for busy in ("#blocks .active", "#slots .active", "li.generated", "li.waiting"):
            expect(page.locator(busy)).to_have_text(re.compile("^[1-9]"))
        daemon.until(lambda: page.locator("#blocks canvas").evaluate(COUNT_PIXELS)[0])
        daemon.until(lambda: load.answered(1))
    points = page.locator("polyline.generated").get_attribute("points").split()
    assert len({point.split(",")[1] for point in points}) > 1

    def drawn_as_reported(pool):
        cells = json.loads(fetch(f"{daemon.url}/pool"))[pool]["cells"]
        pixels = page.locator(f"#{pool} canvas").evaluate(COUNT_PIXELS)
        drawn = [count * len(cells) / sum(pixels) for count in pixels]
        return "c" in cells and drawn == [cells.count(letter) for letter in "acf"]

    daemon.until(lambda: drawn_as_reported("blocks") and drawn_as_reported("slots"))
    assert all(url.startswith(f"{daemon.url}/") for url in asked)

    daemon.child.kill()
    expect(page.locator("#health")).to_have_text("Unreachable")


def test_html_in_a_chat_stays_text(page, serve, llama):
    page.goto(serve(llama, "--choice", HTML, "--alias", HTML).url)
    say(page, HTML)
    expect(page.locator(".assistant footer")).to_contain_text("tokens in")
    for holder in (".user p", ".answer", "#model"):
        expect(page.locator(holder)).to_have_text(HTML)
        expect(page.locator(f"{holder} *")).to_have_count(0)

    with page.expect_request(CHAT) as second:
        say(page, "Again")
    turns = [(turn["role"], turn["content"]) for turn in second.value.post_data_json["messages"]]
    assert turns == [("user", HTML), ("assistant", HTML), ("user", "Again")]


def test_reasoning_is_shown_apart(page, serve, llama):
    page.goto(serve(llama, "--chat-template", THINKING, "-n", "40", "--seed", "1").url)
    say(page, "Hello")
    expect(page.locator(".assistant footer")).to_contain_text("cut off at the limit")
    expect(page.locator(".reasoning")).to_be_visible()
    expect(page.locator(".answer")).to_be_empty()


def test_html_in_reasoning_and_in_a_streams_error_stays_text(page, serve, llama):
    events = [{"choices": [{"delta": {"reasoning_content": HTML}}]}, {"error": {"message": HTML}}]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    page.route(CHAT, lambda route: route.fulfill(body=stream))
    page.goto(serve(llama).url)
    say(page, "Hello")
    expect(page.locator(".assistant footer")).to_have_text("Broken off")
    for holder in (".reasoning", "#problem"):
        expect(page.locator(holder)).to_have_text(HTML)


def test_stop_cancels_the_request(page, serve, llama):
    daemon = serve(llama, *ENDLESS, kv_tokens=1 << 19)
    page.goto(daemon.url)
    say(page, "Hello")
    expect(page.locator(".answer")).to_contain_text("word")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant footer")).to_have_text("Stopped")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    expect(page.get_by_label("Message")).to_be_focused()
    daemon.until(lambda: daemon.metric("slabserve_requests_total", 'outcome="cancelled"') == 1)


def hold_chats(page):
    """Keeps each chat's request from the server, until the test settles it."""
    held = []
    page.route(CHAT, lambda route: held.append(route))
    return held


def until_held(page, held):
    while not held:
        page.wait_for_timeout(10)
    return held.pop()


def test_tab_and_enter_send_and_the_focus_returns_to_the_message(page, serve, llama):
    page.goto(serve(llama, "--choice", "Yes").url)
    page.get_by_label("Message").click()
    for count, question in enumerate(["One", "Two"], start=1):
        page.keyboard.type(question)
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator("footer", has_text="tokens in")).to_have_count(count)
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        expect(page.get_by_label("Message")).to_be_focused()
    expect(page.locator("#turns p:visible")).to_have_text(["One", "Yes", "Two", "Yes"])

    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#turns")).to_be_empty()


def test_a_request_shows_that_it_waits_and_a_second_press_of_send_leaves_it(page, serve, llama):
    held = hold_chats(page)
    page.goto(serve(llama, "--choice", "Yes").url)
    page.get_by_label("Message").fill("Hello")
    page.get_by_role("button", name="Send").dblclick(delay=50)
    for key in ("A", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".assistant footer")).to_have_text("Waiting for the first token")
    until_held(page, held).continue_()
    expect(page.locator("#turns p:visible")).to_have_text(["Hello", "Yes"])
    expect(page.locator(".assistant footer")).to_contain_text("tokens in")


def test_a_failed_send_is_explained_and_loses_no_text(page, serve, llama):
    held = hold_chats(page)
    page.goto(serve(llama).url)
    failures = [
        (lambda route: route.abort(), "cannot be reached"),
        (lambda route: route.fulfill(status=502, body="<html>"), "a proxy before it"),
    ]
    for fail, advice in failures:
        say(page, "First")
        page.get_by_label("Message").fill("Second")
        fail(until_held(page, held))
        expect(page.locator("#problem")).to_contain_text(advice)
        expect(page.get_by_label("Message")).to_have_value("First\n\nSecond")
        expect(page.locator("#turns")).to_be_empty()


def test_a_server_that_dies_in_a_reply_is_explained(page, serve, llama):
    daemon = serve(llama, *ENDLESS, kv_tokens=1 << 19)
    page.goto(daemon.url)
    say(page, "Hello")
    expect(page.locator(".answer")).to_contain_text("word")
    expect(page.locator(".assistant footer")).to_be_empty()
    daemon.child.kill()
    expect(page.locator("#problem")).to_contain_text("closed before the reply ended")


def test_a_full_context_gets_advice(page, serve, llama):
    page.goto(serve(llama, *ENDLESS, "--ctx-size", "64", "--alias", "tiny").url)
    expect(page.locator("#model")).to_have_text("tiny")
    say(page, "Hello")
    expect(page.locator("#problem")).to_contain_text("Clear the chat")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    say(page, "More")
    expect(page.locator("#problem")).to_contain_text(re.compile("Clear the chat.*too long"))
    expect(page.get_by_label("Message")).to_have_value("More")


def test_a_tab_that_returns_from_the_background_shows_nothing_old(page, serve, llama):
    # Headless Chromium hides no tab.
    set_hidden = """value => {
        Object.defineProperty(document, "hidden", { value, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
        return [document.querySelector("#health").textContent, document.querySelector("#gauges").className];
    }"""
    points = "line => line.points.length"
    daemon = serve(llama, "--alias", "old")
    page.goto(daemon.url)
    expect(page.locator("#model")).to_have_text("old")
    daemon.until(lambda: page.locator("polyline.running").evaluate(points) > 2)
    page.evaluate(set_hidden, True)

    daemon.child.kill()
    daemon.child.wait()
    serve(llama, "--alias", "new", "--port", daemon.url.rsplit(":", 1)[1], kv_tokens=1600)
    # Only the first poll after the return is answered, so the chart must have one point.
    page.route("**/metrics", lambda route: None)
    page.route("**/metrics", lambda route: route.continue_(), times=1)
    assert page.evaluate(set_hidden, False) == ["Connecting", "stale"]
    expect(page.locator("#model")).to_have_text("new")
    expect(page.locator("#blocks .free")).to_have_text("100 free")
    assert page.locator("polyline.running").evaluate(points) == 1


def test_on_a_phone_the_chat_fills_the_first_screen(browser, serve, llama):
    screen = {"width": 375, "height": 667}
    with browser.new_page(viewport=screen, is_mobile=True, has_touch=True) as page:
        page.goto(serve(llama, "--alias", "an-organisation/a-model-with-a-long-name").url)
        expect(page.locator("#blocks canvas")).to_be_visible()
        expect(page.locator("#model")).not_to_be_empty()
        assert page.locator("#turns").bounding_box()["height"] >= screen["height"] * 0.4
        for control in ("#clear", "#message", "#send"):
            expect(page.locator(control)).to_be_in_viewport(ratio=1)
            assert page.locator(control).bounding_box()["height"] >= 44


def test_a_key_is_asked_for_only_when_needed(page, serve, llama):
    page.goto(serve(llama, "--alias", "open").url)
    expect(page.locator("#model")).to_have_text("open")
    expect(page.get_by_label("API key")).to_be_hidden()

    page.goto(serve(llama, "--alias", "locked", "--api-key", "sk-test", "--choice", "Yes").url)
    expect(page.locator("#blocks .free")).to_have_text("512 free")
    for key, advice in [("", "needs an API key"), ("sk-é", "ASCII"), ("sk-no", "does not accept")]:
        page.get_by_label("API key").fill(key)
        say(page, "Hello")
        expect(page.get_by_label("API key")).to_be_focused()
        expect(page.locator("#problem")).to_contain_text(advice)
        expect(page.get_by_label("Message")).to_have_value("Hello")

    page.get_by_label("API key").fill("sk-test")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#turns p:visible")).to_have_text(["Hello", "Yes"])
    expect(page.locator("#model")).to_have_text("locked")
    expect(page.locator("#problem")).to_be_hidden()


def test_the_picker_chooses_who_answers_and_whose_pools_are_shown(page, serve, llama, tmp_path):
    config = tmp_path / "config.toml"
    table = "[models.'{0}']\nmodel = '{1}'\nchoice = '{0}'\nkv_tokens = {2}\n"
    config.write_text(table.format("first", llama, 1600) + table.format('a"b', llama, 3200))
    page.goto(serve(f"--config={config}").url)
    for name, blocks in [('a"b', "200"), ("first", "100")]:
        page.get_by_label("Model").select_option(name)
        expect(page.locator("#blocks small")).to_have_text(blocks)
        expect(page.locator("#blocks .free")).to_have_text(f"{blocks} free")
        say(page, "Hello")
        expect(page.locator(".answer").last).to_have_text(name)
        expect(page.get_by_role("button", name="Send")).to_be_enabled()


def test_it_fits_a_phone_under_a_proxys_prefix(page, serve, llama):
    daemon = serve(llama, "--choice", "w" * 200, "--alias", "m" * 100, "--host-cache", "64MiB")
    prefix = f"{daemon.url}/prefix/"

    def proxy(route):
        if route.request.url.startswith(prefix):
            route.continue_(url=route.request.url.replace("/prefix", "", 1))
        else:
            route.abort()

    page.route("**", proxy)
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(prefix)
    say(page, "Hello")
    expect(page.locator(".answer")).to_have_text("w" * 200)
    expect(page.locator("#model")).to_have_text("m" * 100)
    expect(page.locator("#blocks canvas")).to_be_visible()
    expect(page.locator("#tiers")).to_be_visible()
    for box in ("html", "#turns"):
        assert page.locator(box).evaluate("box => box.scrollWidth <= box.clientWidth")
