"""A request holds its adapter from the moment that vLLM has its body, in each way that it can name one."""

import asyncio
import time

import pytest
from urllib3 import encode_multipart_formdata

from modelstage_vllm.adapters.api_server import Usage

JSON = [(b"content-type", b"application/json")]
FORM, FORM_TYPE = encode_multipart_formdata([("file", ("a.wav", bytes(5000))), ("model", "sql"), ("n", "1")])


def names_of(headers, body, chunk):
    messages = [
        {"type": "http.request", "body": body[at : at + chunk], "more_body": at + chunk < len(body)}
        for at in range(0, len(body), chunk)
    ]
    left, admitted, ended = iter(messages), [], []

    async def receive():
        return next(left)

    async def admit(name):
        admitted.append(name)

    async def main():
        usage, earlier = Usage(admit, ended.append), time.monotonic()
        with usage.watching({"headers": headers}, receive) as watched:
            assert [await watched() for _ in messages] == messages
            held = usage.has("sql")
            assert not usage.has("sql", before=earlier)
        assert (held, usage.has("sql")) == ("sql" in ended, False)

    asyncio.run(main())
    assert sorted(admitted) == sorted(ended)
    return set(ended)


@pytest.mark.parametrize("chunk", [7, 10**6])
@pytest.mark.parametrize(
    ("headers", "body", "names"),
    [
        (
            JSON,
            b'{"prompt": "\\"model\\": \\"chat\\"", "x": {"model": "chat"}, "model": "s\\u0071l"}',
            {"sql"},
        ),
        (JSON, b'{"model": "sql", "temperature": NaN}', {"sql"}),
        (JSON, '{"model": "sql"}'.encode("utf-16"), {"sql"}),
        ([*JSON, (b"x-amzn-sagemaker-adapter-identifier", b"sql")], b"{}", {"sql"}),
        ([(b"content-type", FORM_TYPE.encode())], FORM, {"sql"}),
        *((JSON, body, set()) for body in (b'{"model": ["sql"]}', b"[]", b"{", b"\xff", b'{"a":' * 5000)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_the_name_is_seen_and_the_body_passes_unchanged(headers, body, names, chunk):
    assert names_of(headers, body, chunk) == names
