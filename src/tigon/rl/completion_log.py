"""Samples of a run's completions, for people to read."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice, takewhile

from tigon.checkpoint.output_dir import run_files
from tigon.checkpoint.saved_names import COMPLETIONS_FILE
from tigon.config.schema import TrainConfig
from tigon.data.batching.prompts import PromptRecord
from tigon.errors import TigonError
from tigon.generate.generator import Generator, ScoredCompletion
from tigon.generate.prediction import as_lines
from tigon.optim.schedule import Schedule

_SHOWN_CHARACTERS = 200


class CompletionLog:
    """At each logged step, writes the first few groups to a file and prints the first group's best text."""

    def __init__(
        self, config: TrainConfig, generator: Generator, schedule: Schedule, say: Callable[[str], None]
    ) -> None:
        self._path, self._count = config.output_dir / COMPLETIONS_FILE, config.log_completions
        self._generator, self._schedule, self._say = generator, schedule, say
        self._first_step, self._has_written = 0, False

    def __call__(self, prompts: Sequence[PromptRecord], groups: Sequence[Sequence[ScoredCompletion]]) -> None:
        if not (self._count and prompts):
            return
        step = prompts[0].step
        self._first_step = self._first_step or step
        if step % self._schedule.logging_steps and step != self._schedule.total_steps:
            return
        best = max(groups[0], key=lambda each: (each.reward.score is not None, each.reward.score or 0))
        score = "no reward" if best.reward.score is None else f"reward {best.reward.score:g}"
        self._say(f"step {step}, {prompts[0].origin}, {score}: {best.text[-_SHOWN_CHARACTERS:]!r}")
        pairs = islice(zip(prompts, groups, strict=True), self._count)
        lines = as_lines(
            {"step": step} | self._generator.record(prompt, each) for prompt, group in pairs for each in group
        )
        files = run_files(self._path.parent)
        try:
            if self._has_written and self._path.exists():
                files.append(COMPLETIONS_FILE, lines)
            else:
                files.require_free([COMPLETIONS_FILE], "output_dir")
                files.write(COMPLETIONS_FILE, self._lines_before(self._first_step) + lines, is_log=True)
                self._has_written = True
        except (OSError, TigonError) as error:
            self._say(f"Training goes on, but {self._path} is not written: {error}")

    def _lines_before(self, step: int) -> bytes:
        """Returns the lines to keep, since a resumed run repeats the steps after its checkpoint."""
        if not self._path.exists():
            return b""
        with self._path.open("rb") as file:
            return b"".join(takewhile(partial(_is_before, step), file))


def _is_before(step: int, line: bytes) -> bool:
    number = line.removeprefix(b'{"step": ').partition(b",")[0]
    return line.endswith(b"\n") and number.isdigit() and int(number) < step
