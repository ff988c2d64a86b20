from functools import cache

import pytest

from tests.engine.vision.families import write_family
from tests.vision import write_idefics3

_IDEFICS3 = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Call it with a family's name. The folders are shared, so copy one before changing it."""

    def write(family):
        folder, name = tmp_path_factory.mktemp("vision"), _IDEFICS3.get(family)
        return write_idefics3(folder, name) if name else write_family(folder, family)

    return cache(write)
