"""`score` against the model read one text at a time, and under lm-eval."""

import dataclasses
import gzip
import json
import math

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import orthoattn
from orthoattn import UserError
from orthoattn.cli import main
from orthoattn.data import load_tokenizer
from orthoattn.inference import scoring
from tests.support import TINY, write_text

LENGTH = 16  # TINY's data.seq_len; a token is a byte.
START = b"\xff"  # What its training read before each document.


def trained(folder, *settings):
    path = f"data.path={write_text(folder / 'text.txt')}"
    return orthoattn.train(
        orthoattn.load_config("quickstart", *TINY, path, *settings), folder / "a"
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("run"), "train.steps=30", "checkpoint.every=30")


def plainly(run):
    """A function that scores a window alone in its row, with the whole head and no segment ids."""
    apply = jax.jit(run.model.apply)

    def score(context, continuation):
        tokens = [*context, *continuation][-LENGTH - 1 :]
        row = np.pad(tokens[:-1], (0, LENGTH + 1 - len(tokens)))
        logits = np.asarray(apply(run.variables, row[None]))[0, : len(tokens) - 1]
        logs = log_softmax(logits[-len(continuation) :], -1)
        total = logs[range(len(continuation)), list(continuation)].sum()
        return pytest.approx(total, abs=1e-4), logs.argmax(-1).tolist() == list(continuation)

    return score


def check_packed_texts(run):
    pairs = [
        ("the ", "cat"),
        ("the", " mouse"),
        ("c", "a"),
        ("c", "x"),
        ("注", "意"),
        ("ch", "ases"),
    ]
    pairs += [("frozen cat chases the", " cat"), ("the ", "cat")]
    expected = plainly(run)
    found = orthoattn.score(run, pairs, batch_tokens=LENGTH)
    for (context, rest), result in zip(pairs, found, strict=True):
        kept = context.rstrip()
        assert result == expected(START + kept.encode(), (context + rest)[len(kept) :].encode())
    return found


def test_packed_texts_score_as_they_do_alone(run, caplog):
    found = check_packed_texts(run)
    assert {greedy for _, greedy in found} == {True, False}
    assert "1 of 8 contexts lose their beginning" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [("model.network=lstm",), ("model.position=learned", "model.num_experts=2", "mesh.tensor=2")],
    ids=["lstm", "experts"],
)
def test_other_networks_and_meshes_score_alike(tmp_path, settings):
    check_packed_texts(trained(tmp_path, *settings))


def test_a_gpus_larger_batches_give_the_same_scores(run, monkeypatch):
    sizes, packer = [], scoring.Packer
    monkeypatch.setattr(
        scoring, "Packer", lambda **x: sizes.append(x["batch_tokens"]) or packer(**x)
    )
    pairs = [("the cat", " sat"), ("", "a mat")]
    small = orthoattn.score(run, pairs)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    np.testing.assert_allclose(orthoattn.score(run, pairs), small, rtol=1e-5)
    orthoattn.score(run, pairs, batch_tokens=1024)
    assert sizes == [1024, 8192, 1024]


def test_evaluating_other_weights_compiles_nothing_and_scores_them(run, caplog):
    uniform = dataclasses.replace(run, variables=jax.tree.map(lambda x: 0 * x, run.variables))
    assert orthoattn.evaluate(run)["loss"] < 5
    with jax.log_compiles():
        assert orthoattn.evaluate(uniform)["loss"] == pytest.approx(math.log(256))
    assert "Compiling" not in caplog.text


def test_a_long_document_is_read_in_lm_evals_windows(run):
    from lm_eval.utils import get_rolling_token_windows

    text, expected = "the cat chases the naïve mouse, frozen", plainly(run)
    windows = get_rolling_token_windows(list(text.encode()), run.tokenizer.separator, LENGTH, 1)
    parts = [expected(inputs[: len(inputs) - len(rest) + 1], rest) for inputs, rest in windows]
    [(total, _), empty] = orthoattn.score(run, [("", text), ("cat", "")], batch_tokens=LENGTH)
    assert len(parts) == 3
    assert total == pytest.approx(sum(part.expected for part, _ in parts), abs=1e-3)
    assert empty == (0, True)
    assert orthoattn.score(run, []) == []


@pytest.mark.parametrize("template", [True, False])
def test_a_context_follows_the_start_token_only_if_the_tokenizer_adds_it(run, tmp_path, template):
    def token(name):
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return {"id": vocabulary[name], "content": name, "special": True, **flags}

    vocabulary = {"<s>": 0, "</s>": 1, "a": 2, "b": 3, "ab": 4}
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"id": "A", "type_id": 0}
    processor = {
        "type": "TemplateProcessing",
        "single": [start, {"Sequence": text}],
        "pair": [start, {"Sequence": text}, {"Sequence": text | {"id": "B"}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
    }
    file = {
        "version": "1.0",
        "added_tokens": [token("<s>"), token("</s>")],
        "post_processor": processor if template else None,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": ["a b"]},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    tokenizer = load_tokenizer(tmp_path / "tokenizer.json")
    tokenizer.declared = {"start": 0, "transformers": {}}
    other, expected = dataclasses.replace(run, tokenizer=tokenizer), plainly(run)
    found = orthoattn.score(other, [("b", "a"), ("", "a")], batch_tokens=LENGTH)
    assert found == [expected([0] * template + [3], [2]), expected([0], [2])]
    with pytest.raises(UserError, match="'b' has no token of its own"):
        orthoattn.score(other, [("a", "b")])


@pytest.mark.parametrize("pairs", [("ab", "cd"), [("a", "b", "c")], [("a", None)]])
def test_anything_but_pairs_of_strings_is_refused(run, pairs):
    with pytest.raises(UserError, match=r"a list of \(context, continuation\)"):
        orthoattn.score(run, pairs)


@pytest.mark.slow
def test_a_task_may_set_an_option_that_changes_nothing_but_no_other(run):
    from lm_eval.api.instance import Instance

    from orthoattn.harness import HarnessModel

    def answers(**options):
        options |= {"until": [], "max_gen_toks": 4, "do_sample": False}
        request = Instance("generate_until", {}, ("the c", options), 0)
        return HarnessModel(run).generate_until([request])

    greedy = orthoattn.generate(run, ["the c"], max_tokens=4, temperature=0)
    assert answers(num_beams=1, repetition_penalty=1.0, top_k=-1) == greedy
    with pytest.raises(UserError, match="'num_beams': 4"):
        answers(num_beams=4)


def write_rows(path, *rows):
    path.parent.mkdir(exist_ok=True)
    text = "".join(json.dumps(row) + "\n" for row in rows).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)


def lm_eval(run, capsys, tasks, *flags):
    flags = *map(str, flags), "--batch-tokens", str(LENGTH), "--json"
    main(["lm-eval", str(run.workdir), "--tasks", tasks, *flags])
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_the_local_tasks_run_under_lm_eval(run, tmp_path, capsys, real_data):
    expected = plainly(run)
    cloze = [{"context": "the", "continuation": word} for word in ("cat", "zq")]
    write_rows(tmp_path / "lambada_openai.jsonl", *cloze)
    choices = [{"query": "Q\n", "choices": ["zq", "ca"], "gold": gold} for gold in (1, 1, 0)]
    write_rows(tmp_path / "piqa.jsonl.gz", *choices)
    output = tmp_path / "all.json"
    tasks = "lambada_local,piqa_local"
    found = lm_eval(run, capsys, tasks, "--data", tmp_path, "--output", output)
    nats = -np.mean([expected(START + b"the", word)[0].expected for word in (b" cat", b" zq")])
    assert found["lambada_local"]["perplexity,none"] == pytest.approx(math.exp(nats), rel=1e-3)
    assert found["piqa_local"]["acc,none"] == pytest.approx(2 / 3)
    [sample, *_] = json.loads(output.read_text())["samples"]["piqa_local"]
    assert sample["arguments"] == [["Q\nAnswer:", " zq"], ["Q\nAnswer:", " ca"]]

    main(["lm-eval", str(run.workdir), "--tasks", "piqa_local", "--data", str(tmp_path)])
    assert capsys.readouterr().out.split()[:5] == ["piqa_local", "acc", "0.6667", "±", "0.3333"]

    found = lm_eval(run, capsys, "blimp_local", "--data", real_data / "zero-shot", "--limit", 1)
    paradigms = {name: x["acc,none"] for name, x in found.items() if name != "blimp_local"}
    assert len(paradigms) == 67
    assert found["blimp_local"]["acc,none"] == pytest.approx(np.mean([*paradigms.values()]))


@pytest.mark.slow
def test_the_wrong_answers_of_one_copy_of_arc_are_put_right_and_no_others(tmp_path, real_data):
    from orthoattn.harness.local_tasks import task_manager

    def answer(folder):
        tasks = task_manager(["arc_easy_local"], data=folder).load(["arc_easy_local"])["tasks"]
        row = tasks["arc_easy_local"].test_docs()[14]
        assert row["query"].endswith("All living and nonliving material is composed of")
        return row["choices"][row["gold"]]

    lines = (real_data / "zero-shot/arc_easy.jsonl").read_text().splitlines()
    write_rows(tmp_path / "arc_easy.jsonl", *map(json.loads, lines[:20]))
    assert (answer(real_data / "zero-shot"), answer(tmp_path)) == ("elements", "water")


@pytest.mark.slow
def test_a_users_tasks_get_whole_documents_scored_and_text_generated(run, tmp_path, capsys):
    text, prompts = "the cat chases the frozen mouse", ("the c", "naïve m")
    write_rows(tmp_path / "rows.jsonl", *({"text": text, "prompt": x} for x in prompts))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl"), "cache_dir": str(tmp_path)},
        "test_split": "train",
        "doc_to_text": "prompt",
        "doc_to_target": "text",
    }
    greedy = [orthoattn.generate(run, x, max_tokens=8, temperature=0) for x in prompts]
    until = greedy[0][3]
    tasks = {
        "rolling": {"output_type": "loglikelihood_rolling"},
        "writing": {"generation_kwargs": {"until": [until], "max_gen_toks": 8}},
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))
    names, output = ",".join(str(tmp_path / f"{x}.yaml") for x in tasks), tmp_path / "all.json"
    found = lm_eval(run, capsys, names, "--output", output)
    [(total, _)] = orthoattn.score(run, [("", text)], batch_tokens=LENGTH)
    bits = -total / len(text) / math.log(2)
    assert found["rolling"]["bits_per_byte,none"] == pytest.approx(bits, rel=1e-4)
    written = [x["filtered_resps"] for x in json.loads(output.read_text())["samples"]["writing"]]
    assert written == [[x.partition(until)[0]] for x in greedy]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (None, "name the folder that holds it with --data"),
        ({"query": "Q", "choices": ["a", "b"], "gold": 2}, "line 1: gold must be a choice's index"),
        ({"query": "Q", "choices": "ab", "gold": 0}, "choices must be a list of strings"),
        ({"query": None, "choices": ["a", "b"], "gold": 0}, "line 1: query is null"),
        ({"goal": "Q"}, "line 1: no field 'query'"),
    ],
)
def test_a_faulty_file_is_named(run, tmp_path, capsys, row, message):
    if row:
        write_rows(tmp_path / "piqa.jsonl", row)
    with pytest.raises(SystemExit, match="2"):
        lm_eval(run, capsys, "piqa_local", "--data", tmp_path)
    assert message in capsys.readouterr().err
