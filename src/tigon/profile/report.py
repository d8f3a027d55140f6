"""Prints a profile in the terminal, and writes its page, its JSON and its trace."""

import shutil
from contextlib import suppress
from importlib import resources
from pathlib import Path

import jinja2
from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tigon.errors import TigonError
from tigon.models.trace_ranges import Part
from tigon.profile import advice
from tigon.profile.breakdown import WAITS
from tigon.profile.formatting import duration, gain, size
from tigon.profile.results import PartTime, StepProfile
from tigon.runtime.files import read_json_object
from tigon.runtime.publishing import Publisher, draft_in, locked, require_published

PAGE, TRACE, JSON = "profile.html", "trace.json", "profile.json"
_ALWAYS_SHOWN = (Part.DATA, Part.IDLE)


def check_report_folder(folder: Path, key: str) -> None:
    """Refuses a folder in which a report could not be written, before the steps are spent on it."""
    with locked(folder, key):
        _reports(folder).require_free((PAGE, TRACE, JSON), key)


def write_report(folder: Path, profile: StepProfile, trace: Path | None, run_summary: str = "") -> None:
    """Writes the report's files. An earlier profile's are removed only once the new ones are whole."""
    with locked(folder, "profile"), draft_in(folder) as draft:
        # A path that is not valid Unicode must not cost the profile.
        (draft / PAGE).write_text(page(profile, run_summary), encoding="utf-8", errors="backslashreplace")
        (draft / JSON).write_text(profile.as_json() + "\n")
        if trace:
            shutil.copyfile(trace, draft / TRACE)
        require_published(_reports(folder).publish(draft), folder, "profile")


def _reports(folder: Path) -> Publisher:
    return Publisher(folder, "profile", _recognize_report)


def _recognize_report(folder: Path) -> tuple[str, ...]:
    """Names the files of a report that has no manifest."""
    with suppress(TigonError, OSError):
        if {"version", "step_seconds", "limit_seconds"} <= read_json_object(folder / JSON).keys():
            return PAGE, TRACE, JSON
    return ()


def page(profile: StepProfile, run_summary: str = "") -> str:
    """Renders the profile as one self-contained HTML page."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"duration": duration, "size": size, "gain": gain, "of_limit": _of_limit}
    environment.filters |= {"percent": "{:.0%}".format, "width": "{:.2%}".format, "count": "{:,.0f}".format}
    environment.filters |= {"in_effect": advice.effective_experts, "busiest": advice.busiest}
    source = resources.files("tigon.profile").joinpath("page.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(source).render(
        f=profile, parts=_shown(profile), waits=WAITS, run_summary=run_summary, trace=TRACE
    )


def _shown(profile: StepProfile) -> dict[Part, PartTime]:
    off = profile.comparison.off if profile.comparison else None
    return {
        part: time
        for part, time in profile.parts.items()
        if time.seconds or part in _ALWAYS_SHOWN or (off and off.parts[part].seconds)
    }


def _of_limit(time: PartTime) -> str:
    return f"{time.limit_seconds / time.seconds:.0%}" if time.limit_seconds and time.seconds else ""


def show(console: Console, profile: StepProfile, folder: Path) -> None:
    """Prints the profile's tables and findings."""
    step, memory = profile.step_seconds, profile.memory
    limit = f", {profile.limit_seconds / step:.0%} of the limit" if profile.limit_seconds else ""
    speed = f"{profile.tokens_per_step / step:,.0f} tokens a second"
    console.print(Text(f"\nA step takes {duration(step)}: {speed}{limit}", "bold"))
    console.print(_time_table(profile))
    console.print(f"Peak memory is {size(memory.peak)} of {size(memory.capacity)}")
    for name, count in sorted(memory.parts.items(), key=lambda pair: -pair[1]):
        if count >= 0.01 * memory.peak:
            console.print(f"  {name}: {size(count)}")
    batches = profile.batches
    console.print(f"A micro-batch has {batches.tokens:,.0f} tokens; padding is {batches.padding_share:.0%}")
    if loads := profile.expert_load:
        most, layer = max((advice.busiest(load, len(load)), layer) for layer, load in loads.items())
        console.print(f"The busiest expert, in layer {layer}, gets {most:.1f} times the mean load")
    if comparison := profile.comparison:
        on, off = comparison.on, comparison.off
        console.print(
            f"Kernels off ({off.description}): {duration(off.step_seconds)} a step, {size(off.peak_bytes)}, "
            f"loss {off.loss:.4f}"
            if off
            else "Kernels off: out of memory, even with checkpointing"
        )
        console.print(
            f"Kernels on: {duration(on.step_seconds)} a step, {size(on.peak_bytes)}, loss {on.loss:.4f}"
        )
    for note in profile.notes:
        console.print(note)
    console.print(Text("\nWhat would help" if profile.findings else "\nNo change stands out", "bold"))
    for rank, finding in enumerate(profile.findings, 1):
        console.print(f"{rank}. {finding.title} (estimate: {gain(finding.estimated_speedup)})")
        console.print(
            Padding(Text(f"{finding.evidence}\n{finding.change}"), (0, 0, 0, 3), expand=False),
            soft_wrap=False,
        )
    console.print(f"\nThe page is {folder / PAGE}, and the Chrome trace {folder / TRACE}")


def _time_table(profile: StepProfile) -> Table:
    off = profile.comparison.off if profile.comparison else None
    table = Table("Part", box=box.SIMPLE_HEAD)
    for title in ("Time", "Share", "Limit", "Of the limit", *["Kernels off"] * bool(off)):
        table.add_column(title, justify="right")
    for part, time in _shown(profile).items():
        table.add_row(
            part.value,
            duration(time.seconds),
            f"{time.seconds / profile.step_seconds:.0%}",
            "" if time.limit_seconds is None else duration(time.limit_seconds),
            _of_limit(time),
            *([duration(off.parts[part].seconds)] if off else []),
        )
    return table
