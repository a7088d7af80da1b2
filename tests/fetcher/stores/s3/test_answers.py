"""What proxies and stores answer: each is named by its cause, and only what can pass is retried."""

import asyncio
import contextlib
import email.utils
import time

import pytest

from modelstage import ModelstageError
from modelstage.stores.retry import stated_wait
from testbed import faults
from tests.fetcher.outcomes import logged
from tests.fetcher.stores.opened import failure, read, use

PAGE = b"<html><head><title>Stopped here</title></head></html>"
HTML = {"Content-Type": "text/html"}
LASTING = {
    "redirects": [301, 302, 303, 307, 308],
    "conditional or ranged": [304, 416],
    "S3 API": [400, 404],
    "billing": [402, 509],
    "method": [405],
    "HTTPS_PROXY": [407],
    "conflicts": [409],
    "Content-Length": [411],
    "size of a request": [413],
    "URL or the headers": [414, 431],
    "host name": [421],
    "HTTP/1.1": [426, 505],
    "legal": [451],
    "does not implement": [510],
    "loop": [506, 508],
    "is full": [507],
    "captive portal": [511],
    "certificate": [525, 526],
}
PASSING = {
    "too slow": [408, 499],
    "locked": [423],
    "throttled": [429, 529],
    "failing or overloaded": [500, 503],
    "cannot reach the store": [502, 520, 521, 523, 530],
    "gave up waiting": [504, 522, 524],
}


@pytest.fixture
def files():
    return {"a": b"content"}


def failures(uri, relay, answers, *, once=False):
    """For each answer to a read: the failure, and how many requests it took. One client serves for all."""

    async def work(store, objects):
        found = []
        for answer in answers:
            rule = relay.inject(answer, when=faults.reads())
            with pytest.raises(ModelstageError) as caught:
                await store.probe(objects["a"], once=once)
            found.append((caught.value, rule.hits))
            relay.heal(rule)
        return found

    return use(uri, work)


@pytest.mark.parametrize(("table", "slug"), [(LASTING, "store_refused"), (PASSING, "store_unavailable")])
def test_each_status_is_named_by_its_cause(uri, relay, table, slug):
    cases = [(status, words) for words, statuses in table.items() for status in statuses]
    answers = [faults.answer(status, PAGE * (status != 304), HTML) for status, _ in cases]
    for (status, words), (error, hits) in zip(
        cases, failures(uri, relay, answers, once=table is PASSING), strict=True
    ):
        assert (error.reason.slug, error.facts["http_status"], hits) == (slug, status, 1)
        assert words in error.remedy, status


def test_a_page_from_a_proxy_is_not_blamed_on_the_credentials_or_the_object(uri, relay):
    too_large = b"<html><title>400 Request Header Or Cookie Too Large</title></html>"
    answers = [faults.answer(status, PAGE, HTML) for status in (401, 403, 412, 200)]
    answers += [
        faults.answer(400, too_large),
        faults.answer(302, headers={"Location": "https://sso.test/in?s=1"}),
    ]
    found = [error for error, _ in failures(uri, relay, answers)]
    assert [error.facts["http_status"] for error in found] == [401, 403, 412, 200, 400, 302]
    causes = [
        "(Stopped here). That answer is not S3's",
        "firewall",
        "cache or proxy",
        "a web page",
        "headers",
    ]
    for error, words in zip(found, [*causes, "(to https://sso.test/in)"], strict=True):
        assert words in error.message
        assert "s3:GetObject" not in error.message


def test_a_listing_that_a_proxy_answers_with_412_is_not_blamed_on_the_endpoint(uri, relay):
    relay.inject(faults.answer(412))
    assert "cache or proxy" in failure(uri, read).remedy


def test_the_status_outlasts_the_retries(uri, relay):
    rule = relay.inject(faults.answer(502), when=faults.reads())
    error = failure(uri, read, timeout=1)
    assert (error.facts["http_status"], "Gave up" in error.problem, rule.hits > 1) == (502, True, True)


def test_a_store_without_etags_is_not_taken_for_a_web_console(uri, relay):
    relay.inject(faults.response_body(lambda body: body.replace(b"ETag>", b"Else>")), when=faults.is_listing)
    assert "Turn on the store's ETags" in failure(uri, read).remedy


@pytest.mark.parametrize("status", [429, 503])
def test_a_stated_wait_is_kept_and_announced_although_it_outlasts_the_timeout(
    uri, relay, caplog, status, monkeypatch
):
    monkeypatch.setattr("modelstage.stores.retry._last_logged", {})
    relay.inject(faults.error(status, headers={"Retry-After": "3"}), when=faults.reads(), times=1)
    relay.inject(
        faults.error(500, "InternalError"), when=lambda r: faults.reads()(r) and not r.faulted, times=1
    )
    assert use(uri, read, timeout=2.5) == b"content"
    first, second, _ = filter(faults.reads(), relay.requests)
    assert second.time - first.time >= 3
    assert "It asks for a wait of 3 s." in logged(caplog, "retrying")[0]["message"]


@pytest.mark.parametrize(("seconds", "most"), [(1, 3), (86400, 1)])
def test_stated_waits_do_not_go_on_for_ever(uri, relay, seconds, most):
    rule = relay.inject(faults.answer(429, headers={"Retry-After": str(seconds)}), when=faults.reads())
    assert f"a wait of {seconds} s. Gave up" in failure(uri, read, timeout=1).problem
    assert rule.hits <= most


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "1.5"}, 1),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:30 GMT", "date": "Wed, 21 Oct 2015 07:28:00 GMT"}, 30),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:30 GMT"}, 0),
        ({"retry-after": "Wed, 21 Oct 99999 07:28:30 GMT"}, 0),
        ({"retry-after": "soon"}, 0),
        ({"retry-after": "-4"}, 0),
        ({"ratelimit": '"api";r=0;t=287'}, 287),
        ({"ratelimit": '"api";r=40;t=287'}, 0),
    ],
)
def test_a_wait_is_read_in_each_form(headers, seconds):
    assert stated_wait(headers) == seconds


def test_a_store_that_throttles_is_answering_and_one_behind_a_failing_gateway_is_not(uri, relay):
    up = [faults.answer(429), faults.error(503, "SlowDown"), faults.error(403, "AccessDenied")]
    down = [faults.answer(503), faults.error(503, "SlowDownRead"), faults.reset()]

    async def work(store, objects):
        states = [store.answering]
        for answer in (each for pair in zip(down, up, strict=True) for each in pair):
            rule = relay.inject(answer)
            with contextlib.suppress(ModelstageError):
                await store.probe(objects["a"], once=True)
            relay.heal(rule)
            states.append(store.answering)
        return states

    assert use(uri, work) == [True, False] * 3 + [True]


def test_an_objects_age_is_told_by_the_stores_clock(uri, relay):
    relay.inject(faults.response_headers({"Date": email.utils.formatdate(time.time() + 600, usegmt=True)}))
    age = use(uri, lambda store, objects: asyncio.sleep(0, store.now() - objects["a"].modified))
    assert age == pytest.approx(600, abs=30)
