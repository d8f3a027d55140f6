"""Rewards written for TRL and ms-swift, and the secrets that any reward is given."""

import textwrap
from types import SimpleNamespace

import psutil
import pytest
import torch

from tigon import TigonError
from tigon.data.batching.prompts import PromptRecord
from tigon.data.formats.chats import parse_prompt
from tigon.generate.generator import Generator
from tigon.generate.requests import GenerationParams
from tigon.rewards.conventions import DecodedCompletion
from tigon.rewards.runner import RewardRunner

CHAT = [{"role": "system", "content": "Add."}, {"role": "user", "content": "3 + 4?"}]
COMPLETIONS = [DecodedCompletion("7", [55, 0], False), DecodedCompletion("eight", [1, 2, 3], True)]


def inputs_of(**row):
    return parse_prompt(row, None, "rows")[1]


@pytest.fixture
def start_rewards(tmp_path):
    runners = []

    def make(source, *names, **options):
        (path := tmp_path / "reward.py").write_text(textwrap.dedent(source))
        names = [f"{path}{name}" if name[:1] in ("", ":") else name for name in names or [":score"]]
        runners.append(RewardRunner(names, workers=1, **options))
        return runners[-1]

    yield make
    for rewards in runners:
        rewards.close()


def results_of(rewards, **row):
    return rewards.submit_group(inputs_of(**row or {"prompt": CHAT}), COMPLETIONS).result()


def scores_of(rewards, **row):
    results = results_of(rewards, **row)
    assert not any(each.error for each in results), results
    return [each.score for each in results]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_function_for_trl_gets_a_group_as_lists(start_rewards, kind):
    source = f"""
        {kind} score(prompts, completions, completion_ids, nums, bonus, trainer_state, **kwargs):
            assert prompts == [{CHAT}] * 2 and "prompt" not in kwargs
            assert completions == [[dict(role="assistant", content=text)] for text in ("7", "eight")]
            assert nums == [[3, 4], [3, 4]] and kwargs["answer"] == kwargs["solution"] == ["7", "7"]
            kwargs["log_metric"]("seen", 2)
            kwargs["log_extra"]("parsed", [7, b"8"])
            return [len(ids) + bonus + trainer_state.global_step for ids in completion_ids]
    """
    rewards = start_rewards(source, options={"bonus": 10})
    rewards.trainer_state["global_step"] = 100
    assert results_of(rewards, prompt=CHAT, nums=[3, 4], answer="7") == [
        (112, {"seen": 2}, "", {"parsed": 7}),
        (113, {"seen": 2}, "", {"parsed": "b'8'"}),
    ]


@pytest.mark.parametrize("column", ["prompt", "question"])
def test_a_row_of_plain_text_gives_strings(start_rewards, column):
    source = "def score(prompts, completions): return [len(p + c) for p, c in zip(prompts, completions)]"
    assert scores_of(start_rewards(source), **{column: "Why?"}) == [5, 9]


SWIFT = """
    from swift.infer_engine.protocol import ChatCompletionResponse
    from swift.plugin.multi_turn import MultiTurnScheduler, multi_turns
    from swift.utils import get_logger
    from swift.{module} import ORM, AsyncORM, orms

    get_logger().info("loading")
    multi_turns["unused"] = type("Unused", (MultiTurnScheduler,), dict())

    class Accuracy(ORM):
        def __call__(self, texts, solution, messages, is_truncated, **kwargs):
            assert messages[1] == [*{chat}, dict(role="assistant", content="eight")]
            assert is_truncated == [False, True] and kwargs["response_token_ids"][0] == [55, 0]
            return [self.args.scale * (text == wanted) for text, wanted in zip(texts, solution)]

    class Length(AsyncORM):
        def __init__(self):
            self.factor = 2

        async def __call__(self, completions, **kwargs):
            return [self.factor * len(text) for text in completions]

    class NeedsSwift(ORM):
        def __init__(self, args):
            ChatCompletionResponse()

    orms["accuracy"] = Accuracy
    length = Length()
"""


@pytest.mark.parametrize(
    ("module", "name", "scores"),
    [
        ("rewards", ":accuracy", [3, 0]),
        ("plugin", "", [3, 0]),
        ("plugin.orm", ":Length", [2, 10]),
        ("rewards.orm", ":length", [2, 10]),
    ],
)
def test_a_plugin_for_ms_swift_runs_without_ms_swift(start_rewards, module, name, scores):
    rewards = start_rewards(SWIFT.format(module=module, chat=CHAT), name, options={"scale": 3})
    assert scores_of(rewards, messages=CHAT, solution="7") == scores


@pytest.mark.parametrize(
    ("name", "message"),
    [(":other", "It registers accuracy"), (":NeedsSwift", "ChatCompletionResponse is part of ms-swift")],
)
def test_a_plugin_that_cannot_run_is_refused(start_rewards, name, message):
    with pytest.raises(TigonError, match=message):
        start_rewards(SWIFT.format(module="rewards", chat=CHAT), name)


def test_a_column_must_be_in_some_row_and_is_none_in_the_others(start_rewards):
    rewards = start_rewards(
        "def score(completions, tests, **kwargs): return [each is None for each in tests]"
    )
    with pytest.raises(TigonError, match="takes tests, but the rows have only"):
        rewards.expect_columns([inputs_of(prompt=CHAT)])
    rewards.expect_columns([inputs_of(prompt=CHAT, tests=[1])])
    assert scores_of(rewards) == [1, 1]


@pytest.mark.parametrize("result", ["1.0", "[1.0]", "'ab'", "[1, '2']", "[1, float('inf')]"])
def test_a_result_that_is_not_a_reward_for_each_completion_is_an_error(start_rewards, result):
    results = results_of(start_rewards(f"def score(completions): return {result}"))
    assert [(each.score, "returned" in each.error) for each in results] == [(None, True)] * 2


class ReversedDecoder:
    """Finishes the completions in reverse order. Completion n of a group is the single token n."""

    def generate(self, prompts, params, on_finished, on_token):
        group = [
            SimpleNamespace(tokens=torch.tensor([n]), log_probs=torch.zeros(1), is_stopped=False)
            for n in range(params.generations)
        ]
        for number in reversed(range(params.generations)):
            for prompt in range(len(prompts)):
                on_finished(prompt, number, group[number])
        return [group] * len(prompts)


@pytest.mark.parametrize(
    ("others", "scores"),
    [([], [6, 4, None, None]), (["exact_match"], [6, 14, 0, 0])],
    ids=["alone", "summed"],
)
def test_a_group_is_scored_whole_and_in_order_and_none_does_not_apply(start_rewards, others, scores):
    source = """
        def score(completions, **kwargs):
            best = max(map(int, completions))
            return [best - int(each) for each in completions[:2]] + [None, float("nan")]
    """
    rewards = start_rewards(source, ":score", *others, weights=[2, 10][: 1 + len(others)])
    prompts = [PromptRecord(1, n, None, inputs_of(prompt="Pick.", answer="1"), None) for n in range(2)]
    generator = Generator(ReversedDecoder(), lambda ids: str(ids[0]), rewards)
    for group in generator.generate(prompts, GenerationParams(1, generations=4), 0):
        assert [each.reward.score for each in group] == scores
        assert [bool(each.reward.error) for each in group] == [each is None for each in scores]


SECRETS = {
    "key": "sk-SECRET/1+",
    "more": [{"url": "https://me:SECRET@judge/v1?token=SECRET4567", "pem": "a\nSECRET b"}],
}


@pytest.mark.parametrize(
    "body",
    [
        "raise KeyError(kwargs['key'])",
        "raise ValueError('x' * 292 + kwargs['key'])",
        "raise OSError(urllib.parse.quote_plus(kwargs['key']))",
        "raise OSError('no answer at /v1?' + kwargs['more'][0]['url'].partition('?')[2])",
        "return {'x' * 68: kwargs['key']}",
        "raise ValueError(kwargs['more'])",
    ],
    ids=range(6),
)
def test_no_secret_is_in_an_error_or_in_what_a_reward_prints(start_rewards, capfd, body):
    source = f"""
        import os, sys, urllib.parse
        def score(completions, **kwargs):
            print("printed", kwargs["key"], kwargs["more"][0]["pem"], file=sys.stderr)
            os.system("echo " + kwargs["key"])
            {body}
    """
    rewards = start_rewards(source, options=SECRETS)
    error = results_of(rewards)[0].error
    for child in psutil.Process().children():
        if "tigon.rewards.worker" in str(child.cmdline()):
            assert "SECRET4567" not in str((child.cmdline(), child.environ()))
    rewards.close()
    out, printed = capfd.readouterr()
    assert "<hid" in error and "printed <hidden>" in printed
    assert "SEC" not in out + printed + error


def test_no_secret_is_in_a_logged_column_or_in_a_refusal(start_rewards):
    source = "def score(completions, key, log_extra, **_): return log_extra('used', [key] * 2) or [1, 1]"
    assert results_of(start_rewards(source, options=SECRETS))[0].extras == {"used": "<hidden>"}
    with pytest.raises(TigonError, match=r"ValueError at line 2: <hidden>\.$"):
        start_rewards("class score:\n def __init__(self, key): raise ValueError(key)", options=SECRETS)
