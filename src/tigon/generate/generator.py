"""A model's completions of some prompts, and their scores."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from tigon.data.batching.prompts import Asked
from tigon.data.examples import RowEncoder
from tigon.generate.decoder import Decoder
from tigon.generate.requests import Completion, Decoding, Prompt
from tigon.rewards.conventions import Reply
from tigon.rewards.runner import RewardResult, RewardRunner, combined
from tigon.runtime.files import read_json_object

NOT_FINITE = "the model's logits hold NaN or infinity"
_NONE_APPLIES = "every reward_function returned None"
_NAMED_FAULTS = 5  # at a time


class Answer(NamedTuple):
    completion: Completion
    text: str
    verdict: RewardResult


@dataclass(frozen=True)
class Generator:
    """The weights are ready for the decoder inside `whole`. Without a judge, nothing is scored."""

    decoder: Decoder
    text_of: Callable[[Sequence[int]], str]
    judge: RewardRunner | None
    whole: Callable[[], AbstractContextManager[object]] = nullcontext

    def answer(self, asked: Sequence[Asked], how: Decoding, seed: int) -> list[list[Answer]]:
        """Each completion, and each group once it is whole, is scored while the others go on."""
        judge = self.judge
        replies: list[dict[int, Reply]] = [{} for _ in asked]
        pending: dict[tuple[int, int], Future[RewardResult]] = {}
        pending_groups: dict[int, Future[list[RewardResult]]] = {}

        def finished(prompt: int, number: int, completion: Completion) -> None:
            ids, question, group = completion.tokens.tolist(), asked[prompt].question, replies[prompt]
            text = self.text_of(ids[: len(ids) - completion.is_stopped])
            group[number] = Reply(text, ids, not completion.is_stopped)
            if judge:
                pending[prompt, number] = judge.submit(question, text)
            if judge and judge.scores_groups and len(group) == how.generations:
                pending_groups[prompt] = judge.submit_group(question, [group[n] for n in sorted(group)])

        def answer(prompt: int, number: int, completion: Completion) -> Answer:
            text = replies[prompt][number].text
            if not completion.log_probs.isfinite().all():
                return Answer(completion, text, RewardResult(None, {}, NOT_FINITE))
            if not judge:
                return Answer(completion, text, RewardResult(None, {}))
            verdict = pending[prompt, number].result()
            if judge.scores_groups:
                verdict = combined([verdict, pending_groups[prompt].result()[number]])
            if verdict.score is None and not verdict.fault:
                verdict = verdict._replace(fault=_NONE_APPLIES)
            return Answer(completion, text, verdict)

        prompts = [Prompt(each.sample, (seed, each.step, each.number)) for each in asked]
        with self.whole():
            groups = self.decoder.generate(prompts, how, finished)
        return [[answer(i, *each) for each in enumerate(group)] for i, group in enumerate(groups)]

    def record(self, asked: Asked, answer: Answer) -> dict[str, object]:
        """For a file, with the first three keys as in LLaMA-Factory's predictions."""
        texts = {
            "prompt": self.text_of(asked.sample.input_ids.tolist()),
            "predict": answer.text,
            "label": asked.question.ground_truth,
            "row": str(asked.origin),
        }
        verdict = answer.verdict
        return (
            texts
            | ({"reward": verdict.score} if self.judge else {})
            | ({"fault": verdict.fault} if verdict.fault else {})
            | ({"extras": verdict.extras} if verdict.extras else {})
        )


def stop_tokens(folder: Path, config: PreTrainedConfig, encoder: RowEncoder) -> tuple[int, ...]:
    """All that the model's files or its template say may end a reply."""
    path = folder / "generation_config.json"
    given: list[Any] = [
        read_json_object(path).get("eos_token_id") if path.is_file() else None,
        getattr(config.get_text_config(), "eos_token_id", None),
        encoder.tokenizer.eos_token_id,
        encoder.template.end_of_reply,
    ]
    ids = (token for each in given for token in (each if isinstance(each, list) else [each]))
    return tuple(sorted({token for token in ids if isinstance(token, int)}))


def figures_of(answers: Sequence[Answer]) -> dict[str, list[float]]:
    """Lists, so that ranks can pool them before any mean is taken."""
    figures: dict[str, list[float]] = {
        "reward": [each.verdict.score for each in answers if each.verdict.score is not None],
        "reward_failures": [float(bool(each.verdict.fault)) for each in answers],
        "completion_length": [len(each.completion.tokens) for each in answers],
        "completions_cut": [float(not each.completion.is_stopped) for each in answers],
    }
    for each in answers:
        for name, value in each.verdict.figures.items():
            figures.setdefault(f"rewards/{name}", []).append(value)
    return figures


def pooled_means(parts: Sequence[dict[str, list[float]]]) -> dict[str, float]:
    """NaN where there is no value."""
    pooled: dict[str, list[float]] = {}
    for part in parts:
        for name, values in part.items():
            pooled.setdefault(name, []).extend(values)
    return {name: sum(values) / (len(values) or float("nan")) for name, values in pooled.items()}


def faults_of(asked: Sequence[Asked], groups: Sequence[Sequence[Answer]]) -> list[str]:
    pairs = (
        (each.origin, answer.verdict.fault)
        for each, group in zip(asked, groups, strict=True)
        for answer in group
    )
    return list(dict.fromkeys(f"{origin}: {fault}" for origin, fault in pairs if fault))


def report_faults(faults: Sequence[str], say: Callable[[str], None]) -> None:
    for fault in faults[:_NAMED_FAULTS]:
        say(f"no reward for {fault}")
    if (more := len(faults) - _NAMED_FAULTS) > 0:
        say(f"no reward for {more:,} more")
