"""`tigon recipe`."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated

import typer

from tigon.errors import TigonError

_SIZES = {
    "TP": "tensor_parallel_size",
    "PP": "pipeline_parallel_size",
    "VP": "virtual_pipeline_size",
    "EP": "expert_parallel_size",
    "MBS": "micro_batch_size",
    "GBS": "global_batch_size",
}
_LEGEND = """
Add a precision to a name, as in qwen3-vl-30b-h100-bf16, and give it to tigon recipe, plan or train.
TP, PP, VP, EP: tensor, pipeline, virtual pipeline and expert sizes. MBS, GBS: micro and global batch.
No recipe has been run at its full size, and none on Blackwell."""


def recipe(
    name: Annotated[
        str | None, typer.Argument(help="The recipe to print. Without it, all are listed.")
    ] = None,
) -> None:
    """List the pretraining recipes, or print one as a config."""
    print("\n".join(_listing() if name is None else _as_config(name)))


def _listing() -> Iterator[str]:
    from tigon.config.recipes import RECIPES

    def line(name: str, sizes: list[object], precisions: str) -> str:
        return f"{name:<22}{''.join(f'{size:>5}' for size in sizes)}  {precisions}"

    yield line("Recipe", ["GPUs", *_SIZES], "Precisions")
    for stem, group in groupby(RECIPES.values(), lambda each: each.name.rpartition("-")[0]):
        recipes = list(group)
        sizes = [recipes[0].gpus, *(recipes[0].settings[key] for key in _SIZES.values())]
        yield line(stem, sizes, " ".join(each.precision for each in recipes))
    yield _LEGEND


def _as_config(name: str) -> Iterator[str]:
    import yaml

    from tigon.config.recipes import find_recipe, suggest_recipe

    if (found := find_recipe(name)) is None:
        raise TigonError(f"There is no recipe {name!r}. {suggest_recipe(name) or 'tigon recipe lists them.'}")
    yield f"# {found.name}, for {found.gpus} {found.gpu.upper()} GPUs."
    yield "# A benchmark. To pretrain, set dataset, and remove force_router_balance and save_strategy."
    yield yaml.safe_dump(found.settings, sort_keys=False).rstrip()
