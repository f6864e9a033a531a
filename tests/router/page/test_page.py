"""The status page in Chromium, over the real HTTP API and a scripted cluster."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from router.api import stream
from router.generation import JobError
from tests.support.agent_scripts import THOUGHT, writes
from tests.support.scripted_api import HANG, MODEL, WORKER, Gate, says, serve, wait_until
from tests.support.text import chat_text

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp; </div>'
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs `chromium` on the PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser):
    """Whatever a test does, no script may fail, break the page's policy or reach for another host."""
    complaints = []
    with browser.new_context() as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("pageerror", lambda error: complaints.append(error.message))
        page.on("console", lambda line: "Policy" in line.text and complaints.append(line.text))
        page.on("request", lambda sent: "//127.0.0.1:" in sent.url or complaints.append(sent.url))
        yield page
    assert not complaints


def say(page, text):
    expect(page.locator("#send")).to_have_text("Send")
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_it_follows_the_cluster_and_shows_names_as_text(page):
    with serve({}, slo={"ttft_ms": 600_000}) as api:
        policy = page.goto(api.url).headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy
        expect(page.locator("#model")).to_have_text(MODEL)
        expect(page.locator(".worker")).to_contain_text(["decode-03 running · 1 waiting25% of KV"])

        api.chat()
        api.backend.play(JobError("overloaded", "Busy."))
        api.post_chat()
        expect(page.locator(".tile", has_text="Attainment")).to_contain_text("50%1 of 2")

        api.backend.workers = [WORKER, WORKER | {"id": MARKUP, "role": "prefill", "state": "draining"}]
        api.backend.unready_reason = MARKUP
        api.service.config_problem = lambda: f"line 3: {MARKUP}"
        expect(page.locator(".pools .card").first).to_contain_text(f"0 of 1 ready{MARKUP}draining")
        expect(page.locator(".alert")).to_contain_text([MARKUP, f"line 3: {MARKUP}"])
        expect(page.locator("#state")).to_have_text("Not ready")
        expect(page.locator("img")).to_have_count(0)

        page.set_viewport_size({"width": 340, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
    expect(page.locator("#state")).to_have_text("No contact")


def test_the_chat_keeps_text_as_text_and_shows_how_a_reply_ended(page):
    with serve({}) as api:
        page.goto(api.url)
        broken = [*says("Half", finish=None), JobError("failed", "The worker was lost.")]
        api.backend.play(says(f"{MARKUP}\n\n駅伝"), broken, [*says("Wait", finish=None), HANG])
        endings = page.locator(".assistant .note")

        say(page, MARKUP)
        expect(endings).to_contain_text(["prefill-0 → decode-0"])
        assert page.locator("#messages .text").all_text_contents() == [MARKUP, f"{MARKUP}\n\n駅伝"]
        expect(page.locator("#messages img, #messages b")).to_have_count(0)

        say(page, "Go on")
        expect(endings.nth(1)).to_have_text("The worker was lost.")
        assert re.search("駅伝.*Go on", api.last_prompt(), re.S)

        say(page, "More")
        expect(page.locator(".assistant .text").nth(2)).to_have_text("Wait")
        page.get_by_role("button", name="Stop").click()
        expect(endings.nth(2)).to_have_text("Stopped.")
        wait_until(api.backend.all_closed)


def test_the_chat_shows_reasoning_apart_and_skips_keep_alives(page, monkeypatch):
    monkeypatch.setattr(stream, "KEEP_ALIVE_S", 0.002)
    with serve({}) as api:
        api.service.text = chat_text("hybrid")
        first, *rest = writes(f"{THOUGHT}Take a coat.")
        api.backend.play([first, Gate(after_s=0.03), *rest])
        page.goto(api.url)
        say(page, "Rain?")
        expect(page.locator(".assistant .note")).to_contain_text("prefill-0 → decode-0")
        assert page.locator(".thought, .assistant .text").all_text_contents() == [
            "Two places.",
            "Take a coat.",
        ]


def test_with_keys_it_shows_nothing_until_it_is_given_them(page):
    with serve({"alice": "clé-a"}, admin_key="key-of-admin") as api:
        response = page.goto(api.url)
        assert response.status == 401
        for key, state in [("clé-a", "Locked"), ("key-of-admin", "Ready")]:
            expect(page.get_by_label("Admin key")).to_be_visible()
            assert not re.search(f"{MODEL}|decode-0", page.content())
            with page.expect_response("**/admin/status"):
                page.get_by_label("Admin key").fill(key)
                page.keyboard.press("Enter")
            expect(page.locator("#state")).to_have_text(state)

        say(page, "Hello")
        expect(page.locator(".assistant")).to_contain_text("API keys")
        page.get_by_label("API key").fill("clé-a")
        say(page, "Hello")
        expect(page.locator(".assistant .text").last).to_have_text("Hi there")
        assert [job.tenant for job in api.backend.jobs] == ["alice"]

        page.reload()
        expect(page.locator("#state")).to_have_text("Ready")
        page.get_by_role("button", name="Forget keys").click()
        expect(page.locator("#state")).to_have_text("Locked")
