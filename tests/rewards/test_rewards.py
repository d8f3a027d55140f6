"""The built-in rewards, and how `RewardRunner` runs rewards that were written for verl."""

import textwrap
import time

import psutil
import pytest

from tigon import TigonError
from tigon.data.formats.turns import RewardInputs
from tigon.rewards.builtin import boxed_math, exact_match, follows_format
from tigon.rewards.runner import RewardRunner

INPUTS = RewardInputs("source", "7", {"index": 3})
SIGNATURE = "data_source, solution_str, ground_truth, extra_info=None"


@pytest.mark.parametrize(
    ("completion", "truth", "score"),
    [
        (" Red.\n", "red", 1),
        ("<think>blue?</think>\n\nred", "red", 1),
        ("I say <answer> 7 </answer>", 7, 1),
        ("b", ["a", "B"], 1),
        ("0", 0, 1),
        ("<answer> 3 </answer>", "<answer>3</answer>", 1),
        ("4", "<think>\n5?\n</think>\n\n4", 1),
        ("20", 20.0, 1),
        ("2.0", 2.0, 1),
        ("2", 20.0, 0),
        ("not red", "red", 0),
        ("<think>red", "red", 0),
        ("", "red", 0),
        ("", "<answer></answer>", 0),
        ("5 mW", "5 MW", 0),
        ("5 mw", "5 mW", 1),
    ],
)
def test_exact_match(completion, truth, score):
    assert exact_match(completion, truth) == score


@pytest.mark.parametrize(
    ("answer", "truth"),
    [
        ("0.5", r"\frac{1}{2}"),
        (r"\dfrac12", "1/2"),
        (r"-\frac{3}{4}", "-.75"),
        ("1,000", 1000),
        (r"x = 3.0", "3"),
        (r"45^\circ", "45"),
        (r"12 \text{ cm}^2", "12"),
        (r"\$5", "So it is 5.\n#### 5"),
        (r"2\sqrt3", r"2 \sqrt { 3 }"),
        (r"\left(1, 2\right)", r"Hence \boxed{(1,2)}."),
        (r"\text{B}", "B"),
        ("3", "<answer> 3 </answer>"),
        ("0.00001", 1e-05),
        (r"\{1\}", r"\{1\}"),
        ("5", r"5\text{ km}"),
        (r"5.0\,\mathrm{km}", r"5\text{ kilometers}"),
        (r"5\text{ km}", "5 km"),
        (r"\text{5 km}", r"5\text{ km}"),
        (r"3\text{ square feet}", r"3\text{ ft}^2"),
        (r"60\text{ miles per hour}", r"60\text{ mph}"),
        (r"9.8\text{ m/s}^2", "9.8"),
        (r"5\pi\text{ cm}", r"5\pi"),
        (r"18\text{ dollars}", r"\$18.00"),
        (r"1,200\text{ apples}", "1200"),
        (r"\$1,\!200", "1200"),
        (r"1\,200", "1200"),
        (r"50\%", "50"),
        (r"45^{\circ}", r"45\text{ degrees}"),
        (r"20^\circ\text{C}", "20"),
        (r"30^\circ, 60^\circ", "30,60"),
        (r"4\text{ p.m.}", r"4 \text{ p.m.}"),
        (r"3\mathrm{i}", "3i"),
        ("x=3", "x = 3"),
        ("3", "$y=3$"),
        ("(0.5, 1]", r"\left(\frac12,1\right]"),
        (r"\begin{pmatrix}1\\ 2\end{pmatrix}", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}"),
    ],
)
def test_a_boxed_answer_may_be_written_in_another_way(answer, truth):
    assert boxed_math(rf"\boxed{{9}}, no: \boxed{{{answer}}}.", truth) == 1


@pytest.mark.parametrize(
    ("completion", "truth"),
    [
        ("5", "5"),
        (r"\boxed{5", "5"),
        (r"\boxed{5} \boxed{6}", "5"),
        (r"\boxed{0.33}", "1/3"),
        (r"\boxed{1,2}", "12"),
        (r"\boxed{1 2}", "12"),
        (r"\boxed{-5}", "5"),
        (r"\boxed{1/0}", "1"),
        (r"\boxed{}", "0"),
        (r"\boxed{5\text{ million}}", "5"),
        (r"\boxed{}", ""),
        (r"<think>\boxed{5}</think>It is 6.", "5"),
        (r"\boxed{" + "9" * 100_000 + "}", "9"),
        (r"\boxed{" * 20_000, "9"),
    ],
    ids=lambda text: text[:40],
)
def test_a_wrong_or_unboxed_answer_scores_nothing(completion, truth):
    assert boxed_math(completion, truth) == 0


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (r"5\text{ cm}", r"5\text{ km}"),
        (r"5\text{ cm}^2", r"5\text{ cm}^3"),
        (r"5\text{ square feet}", r"5\text{ feet}"),
        (r"5\text{ m/s}", r"5\text{ m}"),
        (r"5\text{ mm}", r"5\text{ Mm}"),
        (r"5\text{ apples}", r"5\text{ oranges}"),
        (r"\$5", r"5\%"),
        (r"\$5", r"5\text{ cents}"),
        (r"5^\circ", r"5\text{ radians}"),
        (r"5^\circ\text{C}", r"5^\circ\text{F}"),
        (r"\sin(30^\circ)", r"\sin(30)"),
        (r"4\text{ p.m.}", r"4\text{ a.m.}"),
        (r"3\mathrm{i}", "3"),
        (r"3\mathrm{e}", "3"),
        (r"2\text{ or more}", "2"),
        (r"2\text{ cm or less}", r"2\text{ cm}"),
        (r"2\text{ less}", "2"),
        (r"2\text{ thirds}", "2"),
        (r"2\text{ tenths}", "2"),
        (r"2\text{ dozen}", "2"),
        (r"2\text{ squared}", "2"),
        ("x=3", "y=3"),
        ("x=1, y=2", "y=1, x=2"),
        ("1, 234", "1234"),
        ("(1,2)", "[1,2]"),
        (r"a\leftarrow b", r"a\rightarrow b"),
        ("0.0000001", "0.0000002"),
    ],
)
def test_another_unit_or_variable_or_more_words_make_another_answer(first, second):
    assert (boxed_math(rf"\boxed{{{first}}}", second), boxed_math(rf"\boxed{{{second}}}", first)) == (0, 0)
    assert boxed_math(rf"\boxed{{{first}}}", first) == boxed_math(rf"\boxed{{{second}}}", second) == 1


@pytest.mark.parametrize(
    ("completion", "score"),
    [
        (r"<think>a</think> \boxed{1}", 1),
        ("a\n</think>\n<answer>1</answer>", 1),
        (r"\boxed{1}", 0),
        ("<think>a</think><answer> </answer>", 0),
        (r"<think>\boxed{1}</think>", 0),
        (r"<think>a</think><think>b</think>\boxed{1}", 0),
    ],
)
def test_format(completion, score):
    assert follows_format(completion) == score


@pytest.fixture
def start_rewards(tmp_path):
    runners = []

    def make(source, name=":score", also=(), **options):
        (tmp_path / "reward.py").write_text(textwrap.dedent(source))
        runners.append(RewardRunner([f"{tmp_path / 'reward.py'}{name}", *also], **options))
        return runners[-1]

    yield make
    for rewards in runners:
        rewards.close()


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_function_written_for_verl_gets_its_arguments_and_its_extras_are_kept(
    start_rewards, tmp_path, kind
):
    (tmp_path / "helper.py").write_text("HALF = 0.5")
    source = f"""
        import numpy
        from helper import HALF
        {kind} compute_score(*, extra_info, ground_truth, solution_str, data_source, bonus):
            assert (data_source, ground_truth, extra_info) == ("source", "7", {{"index": 3}})
            return {{"score": numpy.float32(HALF + bonus), "acc": solution_str == "7", "pred": solution_str}}
    """
    result = start_rewards(source, "", options={"bonus": 2}).submit(INPUTS, "7").result()
    assert result == (2.5, {"acc": 1.0}, "", {})


def test_what_a_reward_prints_goes_to_the_standard_error(start_rewards, capfd):
    start_rewards(f"def score({SIGNATURE}): return print('seen') or 1").submit(INPUTS, "7").result()
    assert capfd.readouterr() == ("", "seen\n")


def test_the_current_folder_is_searched_after_python_s_own(start_rewards, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    (here / "random.py").write_text("raise SystemExit")
    (here / "mine.py").write_text("SCORE = 3")
    monkeypatch.chdir(here)
    rewards = start_rewards(f"import random, mine\ndef score({SIGNATURE}): return mine.SCORE")
    assert rewards.submit(INPUTS, "7").result().score == 3


def test_rewards_are_weighted_and_each_is_logged(start_rewards):
    rewards = start_rewards(f"def score({SIGNATURE}): return 4", also=["exact_match"], weights=[0.5, 3])
    assert rewards.submit(INPUTS, "7").result() == (5, {"reward.py:score": 4, "exact_match": 1}, "", {})


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("1 / 0", "raised ZeroDivisionError at line 5"),
        ("raise SystemExit(3)", "raised SystemExit"),
        ("return float('nan')", "returned nan"),
        ("return {'score': float('inf')}", "no finite number"),
        ("return None", "returned None"),
        ("return '1'", "returned '1'"),
        ("return [1, 2]", r"returned [1, 2]"),
        ("time.sleep(600)", "did not return within 2 s"),
        ("re.match('(a+)+$', 'a' * 99 + 'b')", "did not return within 2 s"),
        ("os.kill(os.getpid(), 11)", "ended its process, with status -11"),
    ],
)
def test_a_reward_that_fails_costs_one_completion(start_rewards, body, error):
    source = f"""
        import os, re, time
        def score({SIGNATURE}):
            if solution_str == "bad":
                {body}
            return 1
    """
    rewards = start_rewards(source, timeout=2, workers=1)
    good, bad, after = (
        each.result() for each in [rewards.submit(INPUTS, text) for text in ("a", "bad", "b")]
    )
    assert (good.score, bad.score, after.score) == (1, None, 1)
    assert error in bad.error and "reward.py:score" in bad.error


def test_closing_ends_a_reward_that_hangs_and_all_that_it_started(start_rewards):
    before = set(psutil.Process().children(recursive=True))
    rewards = start_rewards(
        f"import subprocess\ndef score({SIGNATURE}): subprocess.run(['sleep', '600'])", workers=1
    )
    result, _ = rewards.submit(INPUTS, "a"), rewards.submit(INPUTS, "b")
    while len(started := set(psutil.Process().children(recursive=True)) - before) < 2:
        time.sleep(0.01)
    rewards.close()
    assert result.result(30).score is None
    alive = psutil.wait_procs(started, 1)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("def other(): ...", ":score", "has no function score"),
        (
            "def score(text): ...",
            ":score",
            "must take data_source, solution_str, ground_truth, extra_info",
        ),
        ("import not_installed", "", "raised ModuleNotFoundError at line 1"),
        ("def (", "", "raised SyntaxError"),
        ("", "x.py", "there is no file"),
        ("", "c", "is unknown. Use exact_match, boxed_math, format"),
    ],
)
def test_a_reward_that_cannot_run_is_refused_at_once(start_rewards, source, name, message):
    with pytest.raises(TigonError, match=message):
        start_rewards(source, name)
