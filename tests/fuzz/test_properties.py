"""Seeded. `make fuzz` runs these with many more examples, and then atheris."""

import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.fuzz import properties
from tests.fuzz.properties import PROPERTIES
from tests.fuzz.samples import BACKEND_RESPONSES, DOCUMENTS, SAMPLES, encode_backend_input

seeded_settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("PURVEY_TEST_EXAMPLES", 60)),
    suppress_health_check=list(HealthCheck),
)
TEXT = st.text(st.sampled_from('a 0"\\/[{:,<\0\n好😀\u2028\ud83d\ude00'), max_size=6) | st.sampled_from(
    ["", "\\ud83d", "<think>", "</think>", "`", "https://a.test/ 好", "x" * 600, "error", "custom"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@st.composite
def mutate_document(draw, document):
    """With one member somewhere replaced, added or dropped."""
    if not isinstance(document, dict | list) or not document or draw(st.integers(0, 7)) == 0:
        return draw(JSON)
    copy = document.copy()
    key = draw(st.sampled_from(list(document) if isinstance(document, dict) else range(len(document))))
    change = draw(st.sampled_from(["inside"] * 6 + ["drop", "add"]))
    if change == "drop":
        del copy[key]
    elif change == "add" and isinstance(copy, dict):
        copy[draw(TEXT)] = draw(JSON)
    else:
        copy[key] = draw(mutate_document(document[key]))
    return copy


@st.composite
def splice_bytes(draw, sample):
    start = draw(st.integers(0, len(sample)))
    new = draw(st.binary(max_size=3) | st.sampled_from([b",", b"=", b" ", b"1", b"\n", b"\r", b'"', b"\\"]))
    return sample[:start] + new + sample[start + draw(st.integers(0, 4)) :]


@pytest.mark.parametrize("name", PROPERTIES)
@seeded_settings
@given(st.data())
def test_property_holds_for_mutated_bytes(name, data):
    PROPERTIES[name](data.draw(st.sampled_from(SAMPLES[name]).flatmap(splice_bytes)))


@pytest.mark.parametrize("name", DOCUMENTS)
@seeded_settings
@given(st.data())
def test_property_holds_for_mutated_member(name, data):
    PROPERTIES[name](
        json.dumps(data.draw(st.sampled_from(DOCUMENTS[name]).flatmap(mutate_document))).encode()
    )


@pytest.mark.parametrize("kind", BACKEND_RESPONSES)
@seeded_settings
@given(st.data())
def test_property_holds_for_mutated_backend_response(kind, data):
    response = data.draw(st.sampled_from(BACKEND_RESPONSES[kind]).flatmap(mutate_document))
    properties.check_backend_stream(encode_backend_input(kind, json.dumps(response)))


@pytest.mark.parametrize("name", PROPERTIES)
def test_property_holds_for_samples(name):
    for sample in SAMPLES[name]:
        PROPERTIES[name](sample)


def test_parsers_accept_samples():
    """Otherwise the properties would exercise only the rejection paths."""
    market = properties.create_market()
    assert properties.send_to_relay(market, SAMPLES["relay_envelope"][-1])[1]["status"] == "accepted"
    assert properties.send_to_slashx(market, SAMPLES["slashx_request"][-1])[1]["runStatus"] == "success"
    assert all(map(properties.check_backend_stream, SAMPLES["backend_stream"]))
