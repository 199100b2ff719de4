import json

import pytest
from playwright.sync_api import expect, sync_playwright

from spanbrake.console.main import main
from spanbrake.console.report import Section, build_page
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.store import Reader, Store
from support.stored import Recording, failure, request
from support.tools import program

HOSTILE = "</script><!--<script><img src=x onerror=document.title='hit'>\"'$data`\u2028"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        yield browser
        browser.close()


@pytest.fixture
def report(browser, home, tmp_path):
    """Opens the report of some runs. The test fails if the page errs or asks for anything."""
    page, problems, path = browser.new_page(), [], tmp_path / "report.html"
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda r: r.url.startswith(path.as_uri()) or problems.append(r.url))

    def open_report(runs, *words, at="", extra=None):
        Store(home).write(request([span for run in runs for span in run.spans]))
        if extra:
            path.write_text(build_page(Reader(home), extra=extra), "utf-8")
        else:
            assert main(["report", "-o", str(path), *words]) == 0
        page.goto(f"{path.as_uri()}#{at}")
        return page

    yield open_report
    page.close()
    assert problems == []


def eventful():
    run = Recording("support", ago=500, common={attr.SESSION_ID: "chat-1"})
    run.model(0, 100, write=2000)
    start = run.now_ns
    call = run.tool("fetch_orders", seconds=3)
    retry = {attr.KIND: "recovery", attr.RECOVERY_ACTION: "retry", **failure("transient")}
    run.span("recover", retry, parent=call.span_id, at=start, seconds=1)
    pause = {attr.KIND: "pause", attr.PAUSE_DECISION: "approve"}
    run.span("await", pause, parent=call.span_id, at=start + 10**9, seconds=1)
    run.model(0, 50, read=2000, write=10_100, results=[("fetch_orders", 40_000)])
    stop = {attr.LOOP_ACTION: "stop", attr.LOOP_COUNT: 6, **failure("loop", "It went round", 0.05)}
    run.tool("search", stop, seconds=1)
    return run.end("loop")


def plain(agent="billing", ago=60, tokens=1000):
    run = Recording(agent, ago=ago)
    run.model(tokens)
    return run.end()


def test_the_overview_has_totals_charts_and_findings_that_lead_to_their_step(report):
    page = report([eventful(), plain(ago=3 * 86400)], "--currency", "EUR", "--rate", "10")
    expect(page.locator(".tiles")).to_contain_text("Completed50%")
    expect(page.locator(".tiles")).to_contain_text("€0.53")
    drawn = "Object.values(Chart.instances).map(c => c.data.datasets[0].data.filter(Boolean))"
    completed, cost, _, _ = page.evaluate(drawn)
    assert (completed, cost) == ([1], pytest.approx([0.045, 0.48225]))
    page.get_by_role("link", name="fetch_orders returned 40 KB").click()
    expect(page.locator(".details")).to_contain_text("results of fetch_orders€0.38")


def test_the_waterfall_places_and_marks_each_step(report):
    run = eventful()
    page = report([run], at=f"run/{run.id}")
    steps = page.get_by_role("treeitem")
    for number, words in {3: "retrytransient", 4: "a personapprove", 6: "loop stopped"}.items():
        expect(steps.nth(number)).to_contain_text(words)
    expect(page.locator(".details")).to_contain_text("It went round")
    whole, call = (steps.nth(n).locator(".track i").bounding_box() for n in (0, 2))
    assert (call["x"] - whole["x"]) / whole["width"] == pytest.approx(1 / 6, abs=0.01)
    assert call["width"] / whole["width"] == pytest.approx(3 / 6, abs=0.01)


def test_the_list_filters_and_sorts(report):
    page = report([eventful(), plain(), plain("costly", 900, 90_000)], at="runs")
    agents = page.locator("tbody a")
    expect(agents).to_have_text(["billing", "support", "costly"])
    page.get_by_role("button", name="Cost").click()
    expect(agents).to_have_text(["costly", "support", "billing"])
    page.get_by_label("outcome").select_option("completed")
    expect(agents).to_have_text(["costly", "billing"])
    page.get_by_label("Search").fill("BILL")
    agents.click()
    expect(page.locator("h1")).to_have_text("billing")
    page.go_back()
    expect(agents).to_have_text(["billing"])


def test_the_keyboard_reaches_a_run_and_moves_through_its_steps(report):
    page = report([eventful()], at="runs")

    def tab_to(selector):
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"Tab never reaches {selector}")

    tab_to("tbody a")
    page.keyboard.press("Enter")
    expect(page.get_by_role("treeitem")).to_have_count(7)
    tab_to(".step")
    for key in ("Home", "ArrowDown", "ArrowDown", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.locator(".details h2")).to_contain_text("fetch_orders")
    expect(page.get_by_role("treeitem")).to_have_count(5)
    page.keyboard.press("ArrowDown")
    expect(page.locator(".step:focus")).to_contain_text("turn 2")


def test_the_theme_follows_the_system_and_the_button(report):
    page = report([plain()])
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 24)")
    page.get_by_role("button", name="Light theme").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")


def test_hostile_text_is_shown_as_text_in_every_view(report):
    names = attr.SESSION_ID, attr.USER_ID, attr.ENVIRONMENT, attr.RESPONSE_MODEL, HOSTILE
    run = Recording(HOSTILE, common=dict.fromkeys(names, HOSTILE))
    run.common[attr.RUN_ID] = f"a/b#{HOSTILE}"
    odd = {"type": "tool_call", "name": {"toString": 1}}
    parts = [{"type": "text", "content": HOSTILE}, {"content": {"onclick": "x"}}, None, odd]
    run.model(more={attr.INPUT_MESSAGES: json.dumps([{"role": {"toString": 1}, "parts": parts}])})
    run.model(9000, results=[(HOSTILE, 30_000)])
    run.tool(HOSTILE, failure(HOSTILE, HOSTILE, message=HOSTILE))
    page = report([run.end(HOSTILE, {attr.AGENT_VERSION: HOSTILE})])
    for view in ("Overview", "Failures", "Runs"):
        page.get_by_role("link", name=view, exact=True).click()
        expect(page.locator("nav [aria-current]")).to_have_text(view)
        expect(page.locator("#view")).to_contain_text("</script><!--<script><img src=x")
        assert page.locator("img").count() == 0
    page.locator("tbody a").click()
    for number in range(4):
        page.get_by_role("treeitem").nth(number).click()
        assert HOSTILE in page.locator(".details").text_content()
        assert page.locator("img, [onclick]").count() == 0


def test_right_to_left_text_reads_from_the_right_and_leaves_its_neighbours(report):
    run = Recording("סוכן")
    run.tool("חיפוש", {attr.TOOL_RESULT: "ההזמנה נשלחה!", **failure()})
    page = report([run.end(more={attr.AGENT_VERSION: "2"})], at=f"run/{run.id}")
    first_and_last = """(element) => [0, element.textContent.length - 1].map((at) => {
        const range = new Range();
        range.setStart(element.firstChild, at);
        range.setEnd(element.firstChild, at + 1);
        return range.getBoundingClientRect().x;
    })"""
    result = page.locator("pre", has_text="ההזמנה")
    first, exclamation = result.evaluate(first_and_last)
    box = result.bounding_box()
    assert box["x"] + box["width"] / 2 < exclamation < first
    page.get_by_role("link", name="Runs").click()
    name, version = (page.locator("tbody bdi").nth(n).bounding_box() for n in (0, 1))
    assert name["x"] < version["x"]


def test_a_large_store_is_totalled_whole_and_says_what_it_left_out(report):
    runs = [plain(ago=n) for n in range(30)] + [plain("costly", 9000, 10**6), eventful()]
    page = report(runs, "-n", "8")
    expect(page.locator(".tiles")).to_contain_text("Runs32")
    page.get_by_role("link", name="Runs", exact=True).click()
    expect(page.locator("#view")).to_contain_text("This page holds 8 of 32 runs")
    expect(page.locator("tbody a")).to_have_text(["billing"] * 6 + ["support", "costly"])


def test_a_huge_run_and_a_huge_value_are_shortened_with_a_note(report):
    run = Recording()
    for number in range(2000):
        run.tool(more={attr.TOOL_RESULT: "x" * 50_000, **failure()} if number == 1000 else None)
    page = report([run.end()], at=f"run/{run.id}")
    expect(page.locator("#view")).to_contain_text("1,000 steps in the middle of this run left out")
    expect(page.locator(".details")).to_contain_text("30,000 more characters")


def test_long_messages_stay_messages_and_long_numbers_stay_exact(report):
    run = Recording()
    messages = [{"role": "user", "parts": [{"type": "text", "content": "word " * 9000}]}]
    call = run.model(more={attr.INPUT_MESSAGES: json.dumps(messages)})
    run.tool(more={attr.TOOL_ARGUMENTS: '{"id": 12345678901234567891}'})
    page = report([run.end()], at=f"run/{run.id}/{call.span_id.hex()}")
    assert 100 < len(page.locator(".message pre").text_content()) <= 20_000
    page.keyboard.press("ArrowDown")
    expect(page.locator(".details pre")).to_contain_text("12345678901234567891")


def test_an_empty_report_says_so_and_has_room_for_another_section(report):
    page = report([], extra=Section("<Approvals>", "<form><button>Approve</button></form>"))
    expect(page.locator("#view")).to_contain_text("No runs yet")
    page.get_by_role("link", name="<Approvals>").click()
    expect(page.get_by_role("button", name="Approve")).to_be_visible()
