"""The Hub's listing, and its rate limits."""

import asyncio
import json
import time

import pytest

from testbed.hub import Hub
from tests.fetcher.outcomes import logged
from tests.fetcher.stores.opened import failure, read, use


@pytest.fixture
def hub(monkeypatch):
    with Hub() as hub:
        # The library has read its variables when it was imported.
        template = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.endpoint)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        hub.commit("org/name", {"a": b"content", "b": b"more"})
        yield hub


@pytest.mark.parametrize("route", ["/api/models/org/name", "/tree/", "/resolve/"])
def test_a_rate_limit_is_waited_out_although_its_window_outlasts_the_timeout(hub, route, caplog, monkeypatch):
    monkeypatch.setattr("modelstage.stores.retry._last_logged", {})
    refused = []

    def limit(request, answer):
        if route not in request.path or (refused and time.monotonic() >= refused[0] + 2):
            return answer
        refused.append(time.monotonic())
        return (
            429,
            {"RateLimit": '"api";r=0;t=2', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'},
            b"",
        )

    hub.edit = limit
    assert (use("hf://org/name", read, timeout=1.5), len(refused)) == (b"content", 1)
    assert any("It asks for a wait of 2 s." in event["message"] for event in logged(caplog, "retrying"))


def test_a_listing_is_followed_over_its_pages(hub):
    def in_pages(request, answer):
        if "/tree/" not in request.path:
            return answer
        first, second = json.loads(answer[2])
        if "cursor" in request.query:
            return 200, {}, json.dumps([second, {"type": "directory", "path": "c"}]).encode()
        return (
            200,
            {"Link": f'<{hub.endpoint}{request.target}&cursor=1>; rel="next"'},
            json.dumps([first]).encode(),
        )

    hub.edit = in_pages
    assert use("hf://org/name", lambda _, objects: asyncio.sleep(0, list(objects))) == ["a", "b"]


def test_a_listing_that_never_ends_is_given_up(hub, monkeypatch):
    monkeypatch.setattr("modelstage.stores.hub._MAX_PAGES", 3)

    def endless(request, answer):
        link = {"Link": f'<{hub.endpoint}{request.target}>; rel="next"'}
        return (200, link, b"[]") if "/tree/" in request.path else answer

    hub.edit = endless
    assert failure("hf://org/name", read).reason.slug == "store_refused"


def test_a_status_that_cannot_pass_is_not_retried(hub):
    hub.edit = lambda *_: (511, {}, b"")
    error = failure("hf://org/name", read)
    assert ("captive portal" in error.remedy, error.facts["http_status"], len(hub.requests)) == (True, 511, 1)
