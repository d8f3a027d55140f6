"""Turns prompts into text, and scores it with the rewards."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from tigon.data.batching.prompts import PromptRecord
from tigon.generate.decode_batch import OnToken
from tigon.generate.decoder import Decoder
from tigon.generate.requests import Completion, GenerationParams, Prompt
from tigon.rewards.conventions import DecodedCompletion
from tigon.rewards.runner import RewardResult, RewardRunner, sum_results

NOT_FINITE = "the model's logits hold NaN or infinity"
_NONE_APPLIES = "every reward_function returned None"


class ScoredCompletion(NamedTuple):
    """A completion with its text and its reward."""

    completion: Completion
    text: str
    reward: RewardResult


@dataclass(frozen=True)
class Generator:
    """Runs the decoder, and scores its completions if it has `rewards`.

    `decoding_mode` opens the context in which the model's weights are ready for the decoder.
    """

    decoder: Decoder
    detokenize: Callable[[Sequence[int]], str]
    rewards: RewardRunner | None
    decoding_mode: Callable[[], AbstractContextManager[object]] = nullcontext

    def generate(
        self,
        prompts: Sequence[PromptRecord],
        params: GenerationParams,
        seed: int,
        on_token: OnToken | None = None,
    ) -> list[list[ScoredCompletion]]:
        """Returns each prompt's group. Completions that have ended are scored while the others decode."""
        rewards = self.rewards
        decoded: list[dict[int, DecodedCompletion]] = [{} for _ in prompts]
        pending: dict[tuple[int, int], Future[RewardResult]] = {}
        pending_groups: dict[int, Future[list[RewardResult]]] = {}

        def submit(prompt: int, index: int, completion: Completion) -> None:
            ids, inputs, group = completion.tokens.tolist(), prompts[prompt].question, decoded[prompt]
            text = self.detokenize(ids[: len(ids) - completion.is_stopped])
            group[index] = DecodedCompletion(text, ids, not completion.is_stopped)
            if rewards:
                pending[prompt, index] = rewards.submit(inputs, text)
            if rewards and rewards.scores_groups and len(group) == params.generations:
                pending_groups[prompt] = rewards.submit_group(inputs, [group[n] for n in sorted(group)])

        def collect(prompt: int, index: int, completion: Completion) -> ScoredCompletion:
            text = decoded[prompt][index].text
            if not completion.log_probs.isfinite().all():
                return ScoredCompletion(completion, text, RewardResult(None, {}, NOT_FINITE))
            if not rewards:
                return ScoredCompletion(completion, text, RewardResult(None, {}))
            reward = pending[prompt, index].result()
            if rewards.scores_groups:
                reward = sum_results([reward, pending_groups[prompt].result()[index]])
            if reward.score is None and not reward.error:
                reward = reward._replace(error=_NONE_APPLIES)
            return ScoredCompletion(completion, text, reward)

        seeded = [Prompt(each.sample, (seed, each.step, each.number)) for each in prompts]
        with self.decoding_mode():
            groups = self.decoder.generate(seeded, params, submit, on_token)
        return [[collect(i, *each) for each in enumerate(group)] for i, group in enumerate(groups)]

    def record(self, prompt: PromptRecord, scored: ScoredCompletion) -> dict[str, object]:
        """Returns a line for a JSONL file. The first three keys are those of LLaMA-Factory's predictions."""
        texts = {
            "prompt": self.detokenize(prompt.sample.input_ids.tolist()),
            "predict": scored.text,
            "label": prompt.question.ground_truth,
            "row": str(prompt.origin),
        }
        reward = scored.reward
        return (
            texts
            | dict(prompt.question.identity)
            | ({"reward": reward.score} if self.rewards else {})
            | ({"fault": reward.error} if reward.error else {})
            | ({"extras": reward.extras} if reward.extras else {})
        )
