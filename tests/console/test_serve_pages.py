"""The live report, its approvals, and who may reach them."""

import os
import re

import pytest

from spanbrake.approvals import Approvals, lookup
from support.asking import Person, in_thread, question
from support.otlp import Receiver, wait_until
from support.serving import PATIENCE, TOKEN, Serve, Trace, body_of, http, looping, post, send
from support.tools import program


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """On loopback with no token set, so it makes one for decisions."""
    home = tmp_path_factory.mktemp("pages")
    with Serve("--home", home) as server:
        server.home, server.token = home, re.search(r"password: (\S+)", server.output)[1]
        yield server


@pytest.fixture
def waiting(serve):
    """A run that waits for an approval: the request, and the future of its decision."""
    person = Person()
    asked = question(run_id=os.urandom(8).hex(), shown={"to": "<b>ann</b>"})
    decision = in_thread(lambda: Approvals([person], PATIENCE).ask(asked, home=serve.home))
    return person.next(), decision


def decide(serve, request_id, choice="approve", **options):
    return http("POST", f"{serve.url}/approvals/{request_id}", data={"choice": choice}, **options)


def test_the_report_shows_a_run_that_has_just_come(serve):
    trace = looping(Trace())
    trace.agent("night-porter")
    send(serve.url, trace.spans)
    wait_until(lambda: "night-porter" in http("GET", serve.url).text)
    assert "night-porter" not in http("GET", f"{serve.url}/?agent=another").text
    assert http("GET", f"{serve.url}/?agnet=another").status_code == 400


def test_a_decision_needs_the_token_and_applies_once(serve, waiting):
    request, decision = waiting
    page = http("GET", serve.url)
    assert "&lt;b&gt;ann" in page.text
    assert serve.token not in page.text
    assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
    for wrong in (None, ("ann", "wrong"), (serve.token, ""), ("ann", "пароль")):
        assert decide(serve, request.id, auth=wrong).status_code == 401
    bearer = {"Authorization": f"Bearer {serve.token}"}
    assert decide(serve, request.id, "maybe", headers=bearer).status_code == 400
    assert decide(serve, "0" * 32, headers=bearer).status_code == 404
    assert decide(serve, request.id, headers=bearer).status_code == 200
    assert decide(serve, request.id, "reject", headers=bearer).status_code == 409
    assert decision.result(PATIENCE).choice == "approve"


def test_another_page_can_neither_decide_nor_read(serve, waiting):
    request, _ = waiting
    signed_in = ("ann", serve.token)
    for headers in (
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Host": "other.example"},
    ):
        assert decide(serve, request.id, auth=signed_in, headers=headers).status_code == 403
    assert http("GET", serve.url, headers={"Host": "other.example"}).status_code == 403
    assert lookup(request.id, home=serve.home).state == "pending"
    decide(serve, request.id, "reject", auth=signed_in, headers={"Origin": serve.url})
    assert lookup(request.id, home=serve.home).by == "ann"


def test_a_token_that_is_set_guards_all_but_the_health_check():
    body = body_of(looping(Trace()).spans)
    with Serve(SPANBRAKE_SERVE_TOKEN=TOKEN) as serve:
        assert post(serve.url, body).status_code == 401
        assert http("GET", serve.url).status_code == 401
        assert post(serve.url, body, Authorization=f"Bearer {TOKEN}").status_code == 200
        assert http("GET", serve.url, auth=("", TOKEN)).status_code == 200
        assert TOKEN not in serve.output


@pytest.mark.slow
def test_in_a_browser_its_button_decides_and_another_sites_button_does_not(serve, waiting):
    from playwright.sync_api import sync_playwright

    request, decision = waiting
    action = f"approvals/{request.id}"
    with sync_playwright() as playwright, Receiver() as other_site:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        page = browser.new_page(http_credentials={"username": "ann", "password": serve.token})
        form = f'<form method=post action="{serve.url}/{action}"><button name=choice value=approve>'
        page.route(other_site.url, lambda route: route.fulfill(body=form, content_type="text/html"))
        page.goto(other_site.url)
        page.click("button")
        page.get_by_text("own page").wait_for()

        page.goto(serve.url)
        page.get_by_text(re.compile(r"^Approvals")).first.click()
        card = page.locator(f'form[action="{action}"]')
        card.get_by_label("Note").fill("too much")
        card.get_by_role("button", name="Reject").click()
        page.get_by_text("Decided: reject by ann").wait_for()
        browser.close()
    answer = decision.result(PATIENCE)
    assert (answer.choice, answer.by, answer.note) == ("reject", "ann", "too much")
