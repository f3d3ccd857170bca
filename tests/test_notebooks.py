import nbclient
import nbformat
import pytest

from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_from_an_empty_folder_and_draws_its_figures(path, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    for name in ("MPLBACKEND", "XLA_FLAGS", "PJRT_NPROC"):  # As a user would run it.
        monkeypatch.delenv(name, raising=False)
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    cells = [
        cell for cell in notebook.cells if cell.cell_type == "code" and "plots." in cell.source
    ]
    assert cells
    for cell in cells:
        assert any("image/png" in output.get("data", ()) for output in cell.outputs), cell.source
