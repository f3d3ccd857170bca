"""The same job, installed outside the checkout."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT, TINY


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_finds_its_presets_and_trains(source, tmp_path):
    def python(*arguments, **options):
        return subprocess.check_output(
            [sys.executable, *map(str, arguments)], cwd=tmp_path, text=True, **options
        )

    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", package)

    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "JAX_NUM_CPU_DEVICES": "1"}
    home = python("-c", "import orthoattn; print(orthoattn.__file__)", env=environment)
    assert home.startswith(str(tmp_path))
    command = tmp_path / "site/bin/orthoattn"
    python(command, "train", "quickstart", *TINY, env=environment)
    result = json.loads(python(command, "eval", "runs/quickstart", "--json", env=environment))
    assert result["bits_per_byte"] < 8
