import pytest

from tests.clusters import machines


@pytest.fixture
def nodes(tmp_path):
    machines.require()
    with machines.two_nodes(tmp_path) as both:
        yield both
