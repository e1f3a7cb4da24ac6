"""Checks that apply to a response both as JSON and as a stream."""

import pytest

both_modes = pytest.mark.parametrize("stream", [True, False], ids=["stream", "json"])


def assert_refunded(run, code):
    assert (run.charged, run.error_code, run.http_status, run.protocol_violations) == (False, code, 200, [])
    if run.streamed:
        assert [event for event in run.events if event != "delta"] == ["error"] == run.events[-1:]
    else:
        assert run.response["runStatus"] == "error"
