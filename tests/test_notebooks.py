"""The example notebooks run in a Jupyter kernel, show figures, and write a working TFLite file."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

EXAMPLES = Path(__file__).parents[1] / "examples"
# By notebook: the expected figure count, and assertions on its variables, run as a last cell.
EXPECTATIONS = {
    "dam": (
        1,
        """
assert scores["accuracy"] > 0.8, scores  # Chance is 0.1.
assert np.mean(np.equal(predictions, labels)) >= 0.7, predictions
assert tflite_predictions == predictions
""",
    ),
    "matchinggan": (
        2,
        """
assert history["alignment"][-1] < history["alignment"][0], history
assert len(np.unique(samples[0], axis=0)) == 9
assert difference <= 2, difference
""",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_trains_shows_figures_and_exports(path, tmp_path):
    figure_count, assertions = EXPECTATIONS[path.stem]
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    notebook.cells.append(nbformat.v4.new_code_cell(assertions))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == figure_count
    assert list(tmp_path.glob("dist/*/tflite/*.tflite"))
