"""The tuner and the job's supervisor accept only well-formed messages from each other."""

import pytest

from autotune.job.messages import EndReport, StartRequest, StopRequest, encode, parse_report, parse_request


@pytest.mark.parametrize(
    ("parse", "message"),
    [
        (parse_request, StartRequest(["echo", "two\nlines", "\udcff"], {"A": "b"})),
        (parse_request, StopRequest(1)),
        (parse_request, StopRequest(0.5)),
        (parse_report, EndReport(-9, 1.0, 2.5)),
    ],
)
def test_a_message_survives_as_one_line(parse, message):
    (line,) = encode(message).splitlines()
    assert (type(parse(line)), parse(line)) == (type(message), message)


@pytest.mark.parametrize("parse", [parse_request, parse_report])
@pytest.mark.parametrize(
    "line",
    [
        b"",
        b"[]",
        b'{"argv": [], "env": {}, "folder": "."}',
        b'{"argv": ["true"], "env": {"A": 1}, "folder": "."}',
        b'{"grace_s": "1"}',
        b'{"status": 0, "began_s": 1.0}',
    ],
)
def test_a_malformed_line_is_refused(parse, line):
    with pytest.raises(ValueError):
        parse(line)
