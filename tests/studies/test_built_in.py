"""The studies that ship, and their stored reports."""

import json
import math
import re
import shutil

import jax
import numpy as np
import pytest
from etils import epath

import orthoattn
from orthoattn.config.yaml_settings import read_tree
from orthoattn.studies import jobs, measures, report
from orthoattn.studies.design import built_in, read_study
from orthoattn.studies.judging import judge
from tests.convert.runs import random_run
from tests.support import ROOT

NAMES = list(built_in())
STORED = sorted(x.name for x in ROOT.glob("docs/results/*") if x.name.split("-")[0] in NAMES)
LONG = "recipe", "headline", "blind", "ladder", "recall", "tolerance"


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    """With a model to fine-tune."""
    folder = tmp_path_factory.mktemp("studies")
    stand_in = folder / "pretrained/sentence-transformers/all-MiniLM-L6-v2/imported"
    random_run(stand_in, "model.qk=learned", "model.num_layers=1")
    shutil.copytree(stand_in, folder / "pretrained/distilbert/distilgpt2/imported")
    return folder


@pytest.mark.parametrize(
    ("name", "size"),
    [(name, size) for name in NAMES if "features" not in name for size in ("small", "full")]
    + [("heads", "novels"), ("stability", "novels"), ("positions", "widened")],
)
def test_a_built_in_study_makes_claims_and_searches_several_rates(name, size, workdir):
    study = read_study(name, size, workdir=workdir)
    assert study.claims
    for part in (study.parts[claim.part] for claim in study.claims):
        assert len(part.rates) >= (2 if part.widen else 3)  # Of two, the better is at an edge.


@pytest.mark.parametrize("name", [name for name in NAMES if "features" in name])
def test_a_study_of_the_features_takes_the_best_rate_of_a_stored_search(name):
    searched, arm = ("recall", "frozen") if "recall" in name else ("headline", "learned @ 3e6")
    stored = json.loads((ROOT / "docs/results" / searched / "results.json").read_text())
    (best,) = {part["arms"][arm]["rate"] for part in stored["parts"].values()}
    assert all(best in part.rates for part in read_study(name, "small").parts.values())


def test_the_studies_that_should_share_runs_have_equal_configs():
    def arm(name, size, label, part=None):
        return read_study(name, size).parts[part or name].arms[label]

    headline = arm("headline", "small", "frozen @ 3e6", "equal time")
    assert headline == arm("blind", "small", "frozen")
    assert headline == arm("ladder", "small", "frozen @ 128, 3e6")
    assert headline == arm("recipe", "small", "shift, late induction @ 3e6")
    baseline = arm("headline", "small", "learned @ 3e6", "equal time")
    assert baseline == arm("ladder", "small", "learned @ 128, 3e6")
    assert baseline == arm("recipe", "small", "learned, tuned @ 3e6")
    assert arm("heads", "novels", "4 sliced") == arm("stability", "novels", "orthogonal")


@pytest.mark.parametrize("name", ["recall", "tolerance"])
def test_a_study_on_other_runs_names_the_winners_of_the_headline(name):
    files = built_in()
    winners = [read_tree(epath.Path(files[x]))["winners"] for x in (name, "headline")]
    assert winners[0] == winners[1]


def test_the_headline_has_both_winners_of_the_search_and_a_baseline_level_with_the_learned():
    stored = json.loads((ROOT / "docs/results/recipe/results.json").read_text())
    winners = stored["parts"]["recipe"]["winners"]
    searched = read_study("recipe", "small").parts["recipe"].arms
    headline = read_study("headline", "small").parts["equal time"].arms
    assert headline["frozen @ 3e6"] == searched[winners["frozen"]["arm"] + " @ 3e6"]
    assert headline["learned, key mix @ 3e6"] == searched[winners["learned"]["arm"] + " @ 3e6"]
    scores = winners["learned"]["scores"]
    (own,) = (scores[x] for x in scores if searched[f"{x} @ 3e6"] == headline["learned @ 3e6"])
    assert own / min(scores.values()) - 1 < 0.0015  # The 0.1% that the docs state.


def test_the_novels_preset_has_the_model_that_the_headline_measures():
    measured = read_study("headline", "small").parts["equal time"].arms["frozen @ 9e6"]
    preset = orthoattn.load_config("novels_small")
    assert (preset.model, preset.optimizer.kind) == (measured.model, "muon")


@pytest.mark.slow
def test_every_frozen_candidate_trains_at_most_a_quarter_of_the_numbers():
    part, shares = read_study("recipe", "small").parts["recipe"], {}
    for arm in ("learned, plain", "frozen, plain", *part.choose["frozen"]):
        config = orthoattn.load_config(part.arms[f"{arm} @ 3e6"], "model.num_layers=2")
        model = config.model.build(vocab_size=8)
        variables = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 2), int))
        run = orthoattn.Run(
            config=config, workdir=None, step=0, model=model, variables=variables, tokenizer=None
        )
        shares[arm] = measures.MEASURES["trained_qk_share"](run)
    assert (shares.pop("learned, plain"), shares.pop("frozen, plain")) == (1, 0)
    assert shares["frozen, tuned"] == (4 + 4) * 128 / (2 * 128**2)
    assert 0.2 < max(shares.values()) <= 0.25


@pytest.mark.parametrize("name", STORED)
def test_a_stored_report_follows_from_its_measurements(name, monkeypatch):
    monkeypatch.setattr(report, "figures", lambda part, palette: {})
    folder = ROOT / "docs/results" / name
    made = report.files(judge(json.loads((folder / "results.json").read_text())))["report.md"]
    stored = re.sub(r"!\[figure\].*\n", "", (folder / "report.md").read_text())
    assert made.decode().split() == stored.split()


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_smoke_size_runs_and_reports(name, tmp_path):
    results = orthoattn.study(name, tmp_path, size="smoke")
    for part in results["parts"].values():
        for arm in part["arms"].values():
            assert None not in arm["values"][part["metrics"][0]]
            assert name not in LONG or all(None not in x for x in arm["values"].values())
            assert len(set(arm["runs"])) == part["seeds"]
    folder = tmp_path / f"{name}-smoke"
    figures = [folder / x for x in re.findall(r"\]\((.*)\)", (folder / "report.md").read_text())]
    assert len(figures) >= len(results["parts"])
    assert {x.read_bytes()[:4] for x in figures} == {b"\x89PNG"}
    assert {x.with_suffix(".pdf").read_bytes()[:4] for x in figures} == {b"%PDF"}

    if name == "tolerance":
        sweep = results["parts"][name]["arms"]["frozen"]
        (good, diverged), excess = sweep["sweep"]["loss"][0], sweep["values"]["rate_sensitivity"][0]
        assert diverged is None
        assert good + 2 * excess == pytest.approx(math.log(256), rel=0.1)
    if name == "headline":
        check_a_branch_against_a_straight_run(results, tmp_path)


def check_a_branch_against_a_straight_run(results, workdir):
    found = results["parts"]["equal time"]["arms"]["frozen @ 640"]
    launches = json.loads((workdir / "runs" / found["runs"][0] / "run.json").read_text())[
        "launches"
    ]
    assert launches[0]["step"] == 3
    config = read_study("headline", "smoke").parts["equal time"].arms["frozen @ 640"]
    config = orthoattn.load_config(config, "train.seed=1", "train.learning_rate=1e-2")
    straight = orthoattn.evaluate(orthoattn.train(config, workdir / "straight"))
    assert found["values"]["perplexity"] == pytest.approx([straight["perplexity"]], rel=1e-5)
    # Wv, Wo, the feed-forward and the head, and attention over 4.5 keys on average.
    assert found["values"]["flops"] == [640 * (6 * (10 * 16**2 + 16 * 256) + 12 * 16 * 4.5)]


@pytest.mark.parametrize("name", STORED)
def test_a_built_in_study_has_the_method_of_its_stored_report(name, workdir):
    stored = json.loads((ROOT / "docs/results" / name / "results.json").read_text())
    parts = read_study(stored["study"], stored["size"], workdir=workdir).parts
    for key, part in stored["parts"].items():
        method = part.get("widen", 0), part.get("first_seed", 0), part["seeds"]
        assert (parts[key].widen, parts[key].first_seed, parts[key].seeds) == method


@pytest.mark.slow
@pytest.mark.parametrize("name", [*LONG, *(x for x in STORED if re.search("^features|-", x))])
def test_the_kept_measures_give_a_stored_report_again(name, real_data, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "figures", lambda part, palette: {})
    monkeypatch.delattr(jobs, "train")
    study, size = [*name.split("-"), "small"][:2]
    orthoattn.study(study, tmp_path, size=size, data=str(real_data), reuse=ROOT / "measured.jsonl")
    stored = re.sub(
        r"!\[figure\].*\n", "", (ROOT / "docs/results" / name / "report.md").read_text()
    )
    assert (tmp_path / f"{study}-{size}/report.md").read_text().split() == stored.split()
