import json
import subprocess
import sys

import pytest

from orthoattn.cli import main
from tests.support import ROOT, TINY, write_text


@pytest.fixture
def call(capsys):
    def run(*arguments):
        main([str(argument) for argument in arguments])
        return capsys.readouterr()

    return run


def test_train_eval_and_generate_from_another_directory(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_text(tmp_path / "[red]text.txt")
    trained = call(
        "train", *TINY, "data.path=[red]text.txt", "eval.every=3", "eval.sample_tokens=4"
    )
    assert trained.out == ""
    for expected in (
        "6,800 trained, 384 frozen",
        "data=8",
        "xla",
        "valid_loss",
        "Sample",
        "[red]text",
    ):
        assert expected in trained.err
    workdir = tmp_path / "runs/quickstart"
    assert (workdir / "loss.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.chdir("runs")
    result = json.loads(call("eval", workdir, "--json", "train.batch_size=3").out)
    logged = json.loads((workdir / "metrics.jsonl").read_text().splitlines()[-1])
    assert result["loss"] == pytest.approx(logged["valid_loss"], rel=1e-5)
    assert {"perplexity", "bits_per_byte", "tokens"} <= result.keys()
    assert call("generate", workdir, "--prompt", "注意 [b]", "--max-tokens", 3).out.startswith(
        "注意 [b]"
    )
    assert "has finished" in call("train", workdir, "eval.sample_tokens=0").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train model.qk=ortho", "model.qk=ortho is unknown"),
        ("train quikstart", "did you mean quickstart"),
        ("train data.path=nothing.txt", "nothing.txt"),
        ("train mesh.fsdp=3", "mesh.fsdp=3"),
        ("eval .", "not a work folder"),
        ("generate nowhere --prompt a", "not a work folder"),
        ("import-hf ./nowhere --workdir a", "neither a folder nor"),
        ("export .", "--safetensors"),
        ("bench --plot a.gif", "--plot"),
        ("fly", "invalid choice"),
    ],
)
def test_a_mistake_exits_with_2_and_names_its_cause(
    arguments, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


def test_configs_lists_presets_and_shows_one(call):
    assert "wikitext2_small" in call("configs").out
    assert "qk: learned" in call("configs", "quickstart", "model.qk=learned").out


def test_prepare_counts_the_text(call, tmp_path):
    path = write_text(tmp_path / "a.txt")
    splits = json.loads(call("prepare", f"data.path={path}", "--json").out)["splits"]
    assert splits["train"]["tokens"] + splits["valid"]["tokens"] == path.stat().st_size


@pytest.mark.slow
def test_bench_reports_each_suite_as_json_and_as_a_plot(call, tmp_path):
    output = call(
        "bench", *TINY, "--json", "--rounds", 1, "--peak-tflops", 1, "--plot", tmp_path / "a.svg"
    )
    result = json.loads(output.out)
    assert [row["backend"] for row in result["attention"]] == ["reference", "xla"]
    learned, frozen = result["train"]
    assert (learned["flops"] - frozen["flops"]) * 8 == 2 * 1.5 * 16**2 * 8 * 16  # Wk, half a Wq.
    assert frozen["mfu"] == pytest.approx(frozen["flops"] / frozen["seconds"] / 1e12)
    ordinary, keys_only, _ = result["decode"]
    last_keys = 8 * 8 * 4  # For each row, the induction head keeps one more key in float32.
    assert keys_only["cache_bytes"] * 2 == ordinary["cache_bytes"] - last_keys
    assert "MFU" in output.err
    assert "<svg" in (tmp_path / "a.svg").read_text()


def test_models_and_benchmarks_import_without_a_backend_or_the_data_libraries():
    script = """
import sys
sys.modules.update(dict.fromkeys(["pydantic", "grain", "tensorflow_datasets", "tensorboardX"]))
import orthoattn, orthoattn.bench.workloads, jax._src.xla_bridge as bridge
orthoattn.OrthogonalAttention, orthoattn.kernels.attention, orthoattn.models.Decoder
assert not bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", ["train", "eval"])
def test_the_scripts_are_the_commands(name):
    usage = subprocess.check_output([sys.executable, ROOT / f"{name}.py", "--help"], text=True)
    assert usage.startswith(f"usage: orthoattn {name}")
