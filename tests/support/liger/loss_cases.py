"""Settings and inputs for the losses of `tigon.liger`. Only torch is imported, so any environment can."""

from dataclasses import dataclass, field

import torch

ROWS, TOKENS, WIDTH, VOCABULARY = 6, 11, 24, 203
_TRAINED = ("_input", "lin_weight", "bias")


@dataclass(frozen=True)
class Case:
    kind: str  # as in LigerFusedLinear<kind>Loss
    settings: dict = field(default_factory=dict)
    given: tuple = ()  # the optional arguments of the call
    changed: dict = field(default_factory=dict)  # arguments in place of the drawn ones

    def arguments(self):
        drawn = _draw()
        names = ("lin_weight", "_input", "target")
        if self.kind == "GRPO":
            names = ("_input", "lin_weight", "selected_token_ids", "attention_mask", "advantages")
        else:
            ignored = self.settings.get("ignore_index", -100)
            drawn["target"] = drawn["selected_token_ids"].masked_fill(drawn["attention_mask"] == 0, ignored)
            drawn["nll_target"] = (
                drawn["selected_token_ids"].roll(1, 1).index_fill(1, torch.tensor(0), ignored)
            )
        if self.kind == "KTO":
            names += ("preference_labels",)
        if self.kind == "CrossEntropy":
            drawn |= {name: drawn[name].flatten(0, 1) for name in ("_input", "target")}
        return {name: drawn[name] for name in (*names, *self.given)} | self.changed

    def built_from(self, module, **more):
        return getattr(module, f"LigerFusedLinear{self.kind}Loss")(**self.settings, **more)


def _draw():
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, scale=1.0):
        # bf16 holds these exactly, so every precision starts from the same numbers.
        return (torch.randn(shape, generator=generator) * scale).bfloat16().float()

    hidden, weight = normal(ROWS, TOKENS, WIDTH), normal(VOCABULARY, WIDTH, scale=0.4)
    logits = hidden @ weight.T
    ids = torch.multinomial(logits.softmax(-1).flatten(0, 1), 1, generator=generator).view(ROWS, TOKENS)
    log_probs = logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0]
    mask = (torch.arange(TOKENS) < torch.tensor([11, 4, 7, 1, 9, 6])[:, None]).long()
    mask[0, :2] = mask[4, 3:5] = 0
    return {
        "_input": hidden,
        "lin_weight": weight,
        "bias": normal(VOCABULARY, scale=0.3),
        "selected_token_ids": ids,
        "attention_mask": mask,
        # Mostly positive, since a loss that cancels to nearly 0 has no relative error to speak of.
        "advantages": torch.tensor([1.25, -0.25, 0.0, 1.5, -0.5, 2.0]),
        "old_per_token_logps": log_probs + normal(ROWS, TOKENS, scale=0.4),
        "ref_per_token_logps": log_probs + normal(ROWS, TOKENS, scale=0.5),
        "vllm_is_ratio": normal(ROWS, TOKENS, scale=0.1).exp(),
        "ref_input": normal(ROWS, TOKENS, WIDTH),
        "ref_weight": normal(VOCABULARY, WIDTH, scale=0.1),
        "ref_bias": normal(VOCABULARY, scale=0.3),
        "preference_labels": torch.tensor([True, False, True, True, False, False]),
        "kl": torch.tensor([1.5]),
    }


def results(loss_function, arguments, device="cpu", dtype=torch.float32, frozen=(), autocast=None):
    """The loss, the metrics and the gradients, by name. `dtype` is that of hidden states and heads."""
    placed = {}
    for name, value in arguments.items():
        if torch.is_tensor(value):
            is_cast = name.endswith(("input", "weight", "bias")) or (
                dtype == torch.float64 and value.is_floating_point()
            )
            value = value.to(device, dtype if is_cast else None, copy=True)
            value.requires_grad_(name in _TRAINED and name not in frozen)
        placed[name] = value
    with torch.autocast(torch.device(device).type, autocast, enabled=autocast is not None):
        output = loss_function(**placed)
    if isinstance(output, tuple):
        found = {"loss": output[0]} | {f"metric {place}": each for place, each in enumerate(output[1])}
    else:
        found = {"loss": output} if torch.is_tensor(output) else vars(output)
    # Trainers scale a loss before its backward pass, and each token's by a weight of its own.
    loss = found["loss"]
    (loss * torch.arange(loss.numel(), device=loss.device).add(1).cos().view(loss.shape)).sum().backward()
    found = found | {f"gradient of {name}": placed[name].grad for name in _TRAINED if name in placed}
    return {name: value.detach() for name, value in found.items() if value is not None}


_CLASS_WEIGHTS = torch.linspace(0.2, 2, VOCABULARY)
_Z_LOSS = {"lse_square_scale": 0.01, "return_z_loss": True}
CROSS_ENTROPY = {
    f"{name}, {reduction}": Case("CrossEntropy", settings | {"reduction": reduction}, given)
    for reduction in ("mean", "sum", "none")
    for name, (settings, given) in {
        "plain": ({}, ()),
        "bias": ({"ignore_index": -1, "accum_dtype": torch.float32}, ("bias",)),
        "smoothing": ({"label_smoothing": 0.1}, ("bias",)),
        "class weights": ({"ce_weight": _CLASS_WEIGHTS, "use_token_scaling": True}, ()),
        "z-loss": (_Z_LOSS | {"label_smoothing": 0.2}, ("bias",)),
        "weighted z-loss": (_Z_LOSS | {"ce_weight": _CLASS_WEIGHTS, "use_token_scaling": True}, ()),
    }.items()
} | {
    "accuracy": Case("CrossEntropy", {"return_token_accuracy": True, "return_z_loss": True}),
    "accuracy and z-loss": Case("CrossEntropy", _Z_LOSS | {"return_token_accuracy": True}),
}

_REFERENCE = ("ref_input", "ref_weight")
DPO = {
    name: Case("DPO", {"loss_type": name, "label_smoothing": 0.1, "discopop_tau": 0.7}, _REFERENCE)
    for name in (
        *("sigmoid", "hinge", "exo_pair", "nca_pair", "robust"),
        *("bco_pair", "sppo_hard", "apo_zero", "apo_down", "discopop"),
    )
} | {
    "biases": Case("DPO", {"beta": 0.05, "ignore_index": -1}, (*_REFERENCE, "bias", "ref_bias")),
    "no reference": Case("DPO", {"use_ref_model": False}),
    "averaged": Case("DPO", {"average_log_prob": True, "beta": 0.5}, _REFERENCE),
    "with NLL": Case("DPO", {"compute_nll_loss": True, "alpha": 0.3, "average_log_prob": True}, _REFERENCE),
}

_SMOOTHED = {"beta": 0.3, "alpha": 0.4, "label_smoothing": 0.2, "ignore_index": -1}
CPO = {
    "plain": Case("CPO"),
    "smoothed": Case("CPO", _SMOOTHED | {"average_log_prob": True}, ("bias",)),
    "no NLL": Case("CPO", {"compute_nll_loss": False}),
}
SIMPO = {"plain": Case("SimPO"), "smoothed": Case("SimPO", _SMOOTHED | {"gamma": 1.5}, ("bias",))}
ORPO = {
    "plain": Case("ORPO"),
    "no NLL": Case("ORPO", {"compute_nll_loss": False, "beta": 0.5}, ("nll_target",)),
    "NLL of other tokens": Case("ORPO", {"ignore_index": -1}, ("bias", "nll_target")),
}
KTO = {
    "plain": Case("KTO"),
    "reference": Case("KTO", {"use_ref_model": True}, (*_REFERENCE, "kl")),
    "averaged": Case(
        "KTO",
        {"use_ref_model": True, "average_log_prob": True, "beta": 0.5, "ignore_index": -1},
        (*_REFERENCE, "bias", "ref_bias", "kl"),
    ),
}

_OFF_POLICY = ("old_per_token_logps", "ref_per_token_logps")
_CLIPPED = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")
_BOUNDS = {"epsilon_low": 0.1, "epsilon_high": 0.15, "max_completion_length": 16}
_NO_KL = {"beta": 0.0, "use_ref_model": False}
_RATIOS = torch.tensor([0.9, 1.1, 1.0, 0.7, 1.3, 0.8])
GRPO = {
    **{
        name: Case("GRPO", _BOUNDS | {"loss_type": name}, (*_OFF_POLICY, "vllm_is_ratio"))
        for name in (*_CLIPPED, "sapo", "vespo")
    },
    **{
        f"{name} by sequence": Case(
            "GRPO",
            _BOUNDS | _NO_KL | {"loss_type": name, "importance_sampling_level": "sequence"},
            _OFF_POLICY,
        )
        for name in _CLIPPED
    },
    **{
        f"corrected KL by {level}": Case(
            "GRPO",
            {"loss_type": "luspo", "importance_sampling_level": level, "use_bias_correction_kl": True},
            _OFF_POLICY,
        )
        for level in ("token", "sequence")
    },
    "cispo": Case("GRPO", {"loss_type": "cispo", "epsilon_high": 1.2}, (*_OFF_POLICY, "vllm_is_ratio")),
    "sapo's temperatures": Case(
        "GRPO", {"loss_type": "sapo", "sapo_temperature_pos": 0.5, "sapo_temperature_neg": 3.0}, _OFF_POLICY
    ),
    "vespo's shapes": Case(
        "GRPO",
        {"loss_type": "vespo", "vespo_k_pos": 1.5, "vespo_lambda_pos": 0.5}
        | {"vespo_k_neg": 0.2, "vespo_lambda_neg": 0.0},
        _OFF_POLICY,
        {"vllm_is_ratio": _RATIOS[:, None]},
    ),
    "on policy": Case("GRPO", _NO_KL),
    "KL with no reference": Case("GRPO", {"use_ref_model": False}, _OFF_POLICY),
    "two-sided": Case("GRPO", {"delta": 1.25, "use_bias_correction_kl": True, "beta": 0.5}, _OFF_POLICY),
    "reference states": Case("GRPO", {"temperature": 0.7}, (*_REFERENCE, "bias", "ref_bias")),
    "a ratio for each row": Case("GRPO", {}, _OFF_POLICY, {"vllm_is_ratio": _RATIOS}),
    "counted tokens": Case("GRPO", {}, _OFF_POLICY, {"num_items_in_batch": torch.tensor(100)}),
}

_KINDS = (CROSS_ENTROPY, DPO, CPO, SIMPO, ORPO, KTO, GRPO)
CASES = {f"{case.kind}: {name}": case for each in _KINDS for name, case in each.items()}
