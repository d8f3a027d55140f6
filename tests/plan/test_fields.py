"""Structs cross into csrc/plan by name."""

import json

import numpy as np
import pytest

from support.families import build
from tigon.errors import TigonError
from tigon.ops.library import kernels
from tigon.plan.decoding import DecodeRequest, plan_decoding
from tigon.plan.fields import encode
from tigon.plan.shapes import model_shape

REQUEST = DecodeRequest(
    prompts=4,
    generations=2,
    prompt_tokens=100,
    max_prompt_tokens=40,
    max_new_tokens=16,
    max_rows=6,
    prefill_tokens=64,
    expert_ranks=1,
)


@pytest.fixture(scope="module")
def shape():
    return model_shape(build("llama"), is_fp32=False, kernel_path="portable")


def test_the_order_of_fields_does_not_matter(shape):
    backwards = encode(dict(reversed(REQUEST._asdict().items())))
    result = json.loads(kernels.plan_decoding(encode(shape), backwards, 2**40))
    assert result == plan_decoding(shape, REQUEST, 2**40)._asdict() and result["rows"] == 6


def test_numpy_integers_are_taken(shape):
    request = DecodeRequest(*np.array(REQUEST))
    assert plan_decoding(shape, request, 2**40) == plan_decoding(shape, REQUEST, 2**40)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.pop("heads"), "text lacks the field heads"),
        (lambda text: text.update(head_count=4), "text has no field head_count"),
        (lambda text: text.update(heads=-4), "heads must be an integer that is not negative"),
        (lambda text: text.update(is_gated=1), "is_gated must be true or false"),
    ],
)
def test_a_wrong_field_is_refused_by_name(shape, change, message):
    fields = json.loads(encode(shape))
    change(fields["text"])
    with pytest.raises(TigonError, match=message):
        kernels.plan_decoding(json.dumps(fields), encode(REQUEST), 2**40)
