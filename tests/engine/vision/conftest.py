from functools import cache

import pytest

from tests.engine.vision.families import write_family


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Call it with a family's name. The folders are shared, so copy one before changing it."""
    return cache(lambda family: write_family(tmp_path_factory.mktemp("vision"), family))
