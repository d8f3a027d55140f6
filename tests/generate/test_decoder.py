"""The decoder against stock transformers, and its continuous batching."""

from dataclasses import replace
from itertools import chain

import pytest
import torch

from support.accelerated import accelerated
from support.adapted import everywhere, with_lora
from support.bounds import LOW_PRECISION_RATIO
from support.chats import chat, image, long_chats, mixed_chats
from support.decoding import prompts_of, stock_log_probs
from support.devices import ONE_GPU_PATH, TUNED
from support.families import FAMILIES, IMAGE_TOKEN, MARKERS, build, cast_weights
from support.hosts.layouts import one_row, without
from support.reference import stock_copy, wide_model
from tigon import TigonError
from tigon.generate import decoder as decoder_module
from tigon.generate.decoder import Decoder
from tigon.generate.requests import GenerationParams
from tigon.ops.decoding import Sampling

GREEDY = GenerationParams(12, sampling=Sampling(0.0))
# One token in eight stops, so that completions end at all sorts of lengths.
RAGGED = GenerationParams(20, tuple(range(0, 512, 8)), Sampling(0.9), generations=3, records_routes=True)


def decoder_of(model, device, dtype=torch.float32, **options):
    return Decoder(accelerated(cast_weights(model, dtype), device).eval(), device, dtype, **options)


def tokens_of(groups):
    return [[each.tokens.tolist() for each in group] for group in groups]


def stock_greedy(stock, one, **options):
    ids = stock.generate(**without(one_row([one]), "labels"), max_new_tokens=12, do_sample=False, **options)
    return ids[0, len(one) :].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_decoding_gives_the_tokens_of_transformers(device, family):
    model, chats = build(family).eval(), mixed_chats(family)
    expected = [[stock_greedy(model, one)] for one in chats]
    assert tokens_of(decoder_of(model, device).generate(prompts_of(chats), GREEDY)) == expected


@ONE_GPU_PATH
@pytest.mark.parametrize("penalty", [0.6, 3.0])
def test_a_repetition_penalty_gives_the_tokens_of_transformers_in_reused_slots_and_each_is_streamed(
    device, penalty
):
    model, chats = build("qwen3").eval(), [chat(length, seed=length) for length in (150, 4, 90, 30, 9)]
    expected = [stock_greedy(model, one, repetition_penalty=penalty) for one in chats]
    assert expected != [stock_greedy(model, one) for one in chats]
    streamed = [[] for _ in chats]
    groups = decoder_of(model, device).generate(
        prompts_of(chats),
        replace(GREEDY, repetition_penalty=penalty, max_slots=2),
        on_finished=lambda prompt, _, completion: streamed[prompt].append(int(completion.tokens[-1])),
        on_token=lambda prompt, _, token: streamed[prompt].append(token),
    )
    assert [group[0] for group in tokens_of(groups)] == streamed == expected


@ONE_GPU_PATH
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "llama"])
def test_the_decoder_runs_through_adapters(device, family):
    model, chats = with_lora(build(family), **everywhere(family)).eval(), mixed_chats(family)
    expected = [[stock_greedy(model, one)] for one in chats]
    assert expected != [[stock_greedy(build(family), one)] for one in chats]
    assert (
        tokens_of(decoder_of(model.get_base_model(), device).generate(prompts_of(chats), GREEDY)) == expected
    )


@ONE_GPU_PATH
@pytest.mark.parametrize("family", FAMILIES)
def test_reused_slots_give_the_same_tokens_as_one_large_batch(device, family):
    model, chats = build(family), mixed_chats(family) + mixed_chats(family, 1) + mixed_chats(family, 2)
    stock, decoder = stock_copy(model), decoder_of(model, device)
    together = decoder.generate(prompts_of(chats), RAGGED)
    assert decoder.stats.slots == 27 and decoder.stats.prefills == 1
    few_slots = decoder.generate(prompts_of(chats), replace(RAGGED, max_slots=4))
    assert tokens_of(few_slots) == tokens_of(together)
    assert len({len(each.tokens) for group in together for each in group}) > 5
    for one, group, others in zip(chats, few_slots, together, strict=True):
        for each, other in zip(group, others, strict=True):
            assert each.is_stopped == (int(each.tokens[-1]) % 8 == 0) and (
                each.is_stopped or len(each.tokens) == 20
            )
            with torch.no_grad():
                expected = stock_log_probs(stock, one, each.tokens, 0.9)
            torch.testing.assert_close(each.log_probs.double(), expected, atol=1e-4, rtol=0)
            torch.testing.assert_close(each.routes, other.routes) if each.routes else None


@ONE_GPU_PATH
def test_a_slot_is_refilled_as_soon_as_its_sequence_ends(device):
    decoder, chats = decoder_of(build("qwen3"), device), [chat(5, seed=seed) for seed in range(16)]
    groups = decoder.generate(prompts_of(chats), replace(RAGGED, max_slots=4))
    lengths = [len(each.tokens) for group in groups for each in group]
    late = len(lengths) * (device.type == "cuda")  # On a GPU, an end is seen one step late.
    assert decoder.stats.steps <= (sum(lengths) + late) / 4 + max(lengths)


def test_a_prompt_and_its_images_are_prefilled_once_for_the_group():
    model, chats = build("qwen3_vl"), mixed_chats("qwen3_vl")
    decoder, patches, rows = decoder_of(model, torch.device("cpu")), [], []
    model.model.visual.register_forward_pre_hook(lambda _, given: patches.append(len(given[0])))
    model.model.language_model.layers[0].register_forward_pre_hook(
        lambda _, given: rows.append(len(given[0]))
    )
    decoder.generate(prompts_of(chats), replace(GREEDY, generations=5))
    assert patches == [24 + 32 + 36]
    assert rows == [sum(map(len, chats)) - 3] + [15] * 12


def test_the_recorded_routes_are_those_of_a_forward_pass_over_the_whole_sequence():
    model, one = build("qwen3_moe", mlp_only_layers=[1]), chat(9)
    stock = stock_copy(model)
    for each in decoder_of(model, torch.device("cpu")).generate(
        prompts_of([one]), replace(RAGGED, max_slots=1)
    )[0]:
        ids = torch.cat([one.input_ids, each.tokens[:-1].long()])[None]
        expected = torch.stack(stock(ids, output_router_logits=True).router_logits, 1).topk(2).indices
        routes = torch.cat(each.routes)
        assert torch.equal(routes[:, [0, 2, 3]], expected) and (routes[:, 1] == -1).all()


@ONE_GPU_PATH
def test_a_sampled_media_token_is_text(device):
    model, one = build("qwen3_vl"), chat(3, image(4, 4), 4)
    model.lm_head.weight.data[MARKERS.start :] *= 6
    stock = stock_copy(model)
    group = decoder_of(model, device).generate(prompts_of([one]), GenerationParams(16, generations=4))[0]
    assert any(IMAGE_TOKEN in each.tokens[:-1] for each in group)
    for each in group:
        torch.testing.assert_close(
            each.log_probs.double(), stock_log_probs(stock, one, each.tokens), atol=2e-4, rtol=0
        )


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe", "llama", "qwen3_5_moe"])
def test_in_bf16_the_decoder_is_as_accurate_as_stock(device, family):
    model, chats = wide_model(family, torch.bfloat16), long_chats(family)
    exact, rounded = stock_copy(model), stock_copy(model, torch.bfloat16)
    groups = decoder_of(model, device, torch.bfloat16).generate(
        prompts_of(chats), GenerationParams(40, generations=2)
    )
    pairs = [(one, each) for one, group in zip(chats, groups, strict=True) for each in group]
    with torch.no_grad():
        expected, theirs = (
            torch.cat([stock_log_probs(m, one, each.tokens) for one, each in pairs]) for m in (exact, rounded)
        )
    ours = torch.cat([each.log_probs for _, each in pairs])
    assert (ours - expected).norm() < LOW_PRECISION_RATIO * (theirs - expected).norm()


@pytest.mark.parametrize("device", [TUNED], indirect=True)
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_a_decode_step_from_a_cuda_graph_gives_the_same_bits(device, family, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(1), replay(graph)))
    prompts, params = prompts_of(long_chats(family)), replace(RAGGED, max_slots=4)
    eager = decoder_of(
        wide_model(family, torch.bfloat16), device, torch.bfloat16, cuda_graphs=False
    ).generate(prompts, params)
    decoder = decoder_of(wide_model(family, torch.bfloat16), device, torch.bfloat16)
    for _ in range(2):
        for ours, theirs in zip(
            *(chain(*each) for each in (decoder.generate(prompts, params), eager)), strict=True
        ):
            torch.testing.assert_close(vars(ours), vars(theirs), rtol=0, atol=0)
    assert len(replays) == 2 * (decoder.stats.steps - 1)


def test_with_little_memory_fewer_slots_run_and_more_memory_is_borrowed(monkeypatch):
    prompts, borrowed = prompts_of(mixed_chats("qwen3_5_moe")), []
    decoder = decoder_of(
        build("qwen3_5_moe"), torch.device("cpu"), borrow_memory=lambda: borrowed.append(1) or torch.no_grad()
    )
    expected = tokens_of(decoder.generate(prompts, RAGGED))
    assert not borrowed
    monkeypatch.setattr(decoder_module, "available_memory", lambda _: 0)
    assert tokens_of(decoder.generate(prompts, RAGGED)) == expected
    assert borrowed and decoder.stats.slots == 1


def test_no_prompt_gives_nothing_and_one_token_is_no_prompt():
    decoder = decoder_of(build("llama"), torch.device("cpu"))
    assert decoder.generate([], GREEDY) == []
    with pytest.raises(TigonError, match="at least two tokens"):
        decoder.generate(prompts_of([chat(1)]), GREEDY)
