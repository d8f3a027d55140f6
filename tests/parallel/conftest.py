import pytest

from support.parallel.clusters import write_inputs
from support.parallel.ranks import Pool


@pytest.fixture(scope="module")
def pool():
    """Returns a function that gives a pool of ranks. The last pool stays open for the next test."""
    held = []

    def get(size, backend="gloo"):
        if held and not (held[0].is_open and (held[0].size, held[0].backend) == (size, backend)):
            held.pop().close()
        if not held:
            held.append(Pool(size, backend))
        return held[0]

    yield get
    for each in held:
        each.close()


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))
