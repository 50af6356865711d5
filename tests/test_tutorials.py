"""Each tutorial runs top to bottom in a fresh kernel, from a folder that is not the checkout."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

TUTORIALS = sorted((Path(__file__).parents[1] / "nbs" / "tutorials").glob("*.ipynb"))
NEEDS = {"00_repair": ["real_data", "hub", "parser"], "01_quick_start": ["real_data", "hub"], "03_hub_model": ["hub"]}


@pytest.mark.slow
@pytest.mark.parametrize("tutorial", TUTORIALS, ids=lambda path: path.stem)
def test_a_tutorial_runs(tutorial, tmp_path, request):
    for fixture in NEEDS.get(tutorial.stem, []):
        request.getfixturevalue(fixture)
    notebook = nbformat.read(tutorial, as_version=4)
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
