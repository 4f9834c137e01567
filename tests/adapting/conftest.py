import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder in which `gadgets` is installed."""
    folder = tmp_path_factory.mktemp("gadgets")
    (folder / "gadgets-1.dist-info").mkdir()
    shutil.copy(Path(__file__).with_name("gadgets.py"), folder)
    return folder
