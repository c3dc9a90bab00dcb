"""The files of a data folder."""

import pytest

from drafthead.data.shards import DataFolder
from drafthead.errors import InputError
from drafthead.files import write_versioned


@pytest.mark.parametrize(
    "manifest", [{"day": "2025-01-01", "settings": None}, {"day": "soon", "settings": {}}, {"settings": {}}]
)
def test_a_manifest_with_a_wrong_field_is_called_damaged(tmp_path, manifest):
    folder = DataFolder(tmp_path)
    write_versioned(folder.manifest, manifest)
    with pytest.raises(InputError, match=r"manifest\.json"):
        folder.settings()
        folder.day()
