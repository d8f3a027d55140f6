"""The fused losses against their formulas in fp64."""

from dataclasses import replace

import pytest
import torch

from support.bounds import assert_tensors_as_accurate, assert_tensors_match
from support.liger.loss_cases import CASES, ROWS, TOKENS, VOCABULARY, WIDTH, results
from support.liger.loss_formulas import formula_of
from support.trace import OperatorTrace
from tigon import liger
from tigon.errors import TigonError

CROSS_ENTROPY, DPO, GRPO = "CrossEntropy: plain, mean", "DPO: sigmoid", "GRPO: dapo"
CPO, ORPO, KTO = "CPO: plain", "ORPO: plain", "KTO: reference"
EACH_KIND = pytest.mark.parametrize(
    "name", [CROSS_ENTROPY, "CrossEntropy: plain, none", DPO, GRPO, CPO, ORPO, KTO]
)


def exact(case, **options):
    return results(formula_of(case), case.arguments(), dtype=torch.float64, **options)


def fused(case, device="cpu", **options):
    return results(case.built_from(liger), case.arguments(), device, **options)


@pytest.mark.parametrize("name", CASES)
def test_loss_metrics_and_gradients_match_the_formula(device, name):
    assert_tensors_match(fused(CASES[name], device), exact(CASES[name]))


@EACH_KIND
@pytest.mark.parametrize(
    "precision",
    [{"dtype": torch.bfloat16}, {"autocast": torch.bfloat16}, {"autocast": torch.float16}],
    ids=["bf16", "bf16 autocast", "fp16 autocast"],
)
def test_low_precision_gradients_are_as_accurate_as_torchs(device, name, precision):
    case = CASES[name]
    ours, stock = (
        fused(case, device, **precision),
        results(formula_of(case), case.arguments(), device, **precision),
    )
    gradients = {key: value for key, value in exact(case).items() if key.startswith("gradient")}
    assert_tensors_as_accurate(*({key: each[key] for key in gradients} for each in (ours, stock)), gradients)
    assert ours["loss"].dtype == torch.float32


@EACH_KIND
@pytest.mark.parametrize("frozen", ["lin_weight", "_input"])
def test_one_input_may_be_frozen(device, name, frozen):
    assert_tensors_match(fused(CASES[name], device, frozen=[frozen]), exact(CASES[name], frozen=[frozen]))


@EACH_KIND
def test_no_logits_are_held_and_a_frozen_head_gets_no_buffer(device, name):
    arguments = {key: value.to(device) for key, value in CASES[name].arguments().items()}
    arguments["_input"].requires_grad_()
    with OperatorTrace() as trace:
        output = CASES[name].built_from(liger)(**arguments)
        (output[0] if isinstance(output, tuple) else output).sum().backward()
    assert trace.named("tigon::")
    assert max(shape.numel() for shape in trace.allocated) <= ROWS * TOKENS * WIDTH < VOCABULARY * WIDTH


@pytest.mark.parametrize("name", [CROSS_ENTROPY, DPO, GRPO, "GRPO: vespo", "GRPO: luspo by sequence"])
def test_masked_rows_are_never_read(device, name):
    case, with_nans = CASES[name], {}
    arguments = case.arguments()
    is_masked = arguments["target"] == -100 if "target" in arguments else arguments["attention_mask"] == 0
    for key in arguments.keys() & {"_input", "ref_input", "old_per_token_logps", "ref_per_token_logps"}:
        with_nans[key] = arguments[key].clone()
        with_nans[key][is_masked] = torch.nan
    ours, expected = fused(replace(case, changed=with_nans), device), exact(case)
    if case.kind == "DPO":  # Its mean logits are over all positions.
        del ours["metric 2"], ours["metric 3"], expected["metric 2"], expected["metric 3"]
    assert_tensors_match(ours, expected)


@pytest.mark.parametrize(
    "name", [CROSS_ENTROPY, "CrossEntropy: z-loss, mean", "DPO: with NLL", GRPO, "GRPO: grpo", CPO, ORPO, KTO]
)
def test_a_batch_with_nothing_to_score_has_zero_gradients(device, name):
    case = CASES[name]
    key, value = ("attention_mask", 0) if case.kind == "GRPO" else ("target", -100)
    found = fused(replace(case, changed={key: torch.full_like(case.arguments()[key], value)}), device)
    assert all(each.isfinite().all() for each in found.values())
    assert not found["gradient of _input"].any() and not found["gradient of lin_weight"].any()


@pytest.mark.parametrize("name", [DPO, GRPO])
def test_hidden_states_may_be_a_slice(device, name):
    loss = CASES[name].built_from(liger)

    def on_a_slice(_input, **others):
        return loss(_input=torch.cat([_input, _input], 1)[:, TOKENS:], **others)

    assert_tensors_match(results(on_a_slice, CASES[name].arguments(), device), exact(CASES[name]))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        (CROSS_ENTROPY, {"softcap": 30.0}, "does not have softcap"),
        (CROSS_ENTROPY, {"return_predicted_tokens": True}, "does not have return_predicted_tokens"),
        (CROSS_ENTROPY, {"accum_dtype": torch.float64}, "does not have accum_dtype"),
        (
            CROSS_ENTROPY,
            {"ce_weight": torch.ones(VOCABULARY), "label_smoothing": 0.1},
            "ce_weight with label",
        ),
        (CROSS_ENTROPY, {"return_token_accuracy": True, "reduction": "none"}, "return_token_accuracy with"),
        (CROSS_ENTROPY, {"reduction": "average"}, "reduction is 'average'"),
        (CROSS_ENTROPY, {"label_smoothing": 2.0}, "label_smoothing is 2.0"),
        (CROSS_ENTROPY, {"ce_weight": torch.ones(3)}, r"ce_weight has shape \[3\]"),
        (DPO, {"loss_type": "ipo"}, "loss_type is 'ipo'"),
        (DPO, {"loss_type": "exo_pair", "label_smoothing": 0.0}, "exo_pair needs"),
        (DPO, {"loss_type": "robust", "label_smoothing": 0.5}, "robust needs"),
        (CPO, {"label_smoothing": -0.1}, "label_smoothing is -0.1"),
        (GRPO, {"loss_type": "ppo"}, "loss_type is 'ppo'"),
        (GRPO, {"importance_sampling_level": "sequence_token"}, "level is 'sequence_token'"),
        (GRPO, {"loss_type": "sapo", "importance_sampling_level": "sequence"}, "sapo needs"),
        (GRPO, {"loss_type": "dr_grpo", "max_completion_length": None}, "needs max_completion_length"),
        (GRPO, {"delta": 0.0}, "delta is 0.0"),
    ],
)
def test_a_setting_that_cannot_be_computed_is_refused_by_name(name, settings, message):
    with pytest.raises(TigonError, match=message):
        fused(replace(CASES[name], settings=CASES[name].settings | settings))


@pytest.mark.parametrize(
    ("name", "changed", "message"),
    [
        (CROSS_ENTROPY, {"lin_weight": torch.empty(0)}, "gather a sharded head"),
        (CROSS_ENTROPY, {"bias": torch.zeros(3)}, r"bias has shape \[3\]"),
        (CROSS_ENTROPY, {"target": torch.zeros(5).long()}, r"must have \[66\], not \[5\]"),
        (CROSS_ENTROPY, {"target": torch.full([ROWS * TOKENS], VOCABULARY)}, str(VOCABULARY)),
        (DPO, {"target": torch.zeros(5, TOKENS).long()}, "2 x pairs"),
        (DPO, {"ref_weight": None}, "needs ref_input and ref_weight"),
        (ORPO, {"nll_target": torch.zeros(ROWS, 3).long()}, r"must have \[3, 11\]"),
        (KTO, {"preference_labels": None}, "whether each of the 6 rows is good"),
        (KTO, {"preference_labels": torch.ones(ROWS, 1)}, "whether each of the 6 rows is good"),
        (GRPO, {"ref_per_token_logps": None}, "needs ref_per_token_logps"),
        (GRPO, {"advantages": torch.ones(ROWS, TOKENS)}, "advantages has shape"),
        (GRPO, {"vllm_is_ratio": torch.ones(TOKENS)}, "vllm_is_ratio has shape"),
        (GRPO, {"selected_token_ids": torch.full([ROWS, TOKENS], -100)}, "neither masked nor ignore_index"),
    ],
)
def test_a_bad_argument_is_named(name, changed, message):
    with pytest.raises(TigonError, match=message):
        fused(replace(CASES[name], changed=changed))
