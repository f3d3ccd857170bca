"""A study's results as Markdown, with a figure for each part."""

import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.figure import Figure

from orthoattn import plots
from orthoattn.studies.results import Results


def files(results: Results) -> dict[str, bytes]:
    """The report and its figures, by file name."""
    made, lines = {}, _summary(results)
    for index, (name, part) in enumerate(results["parts"].items(), 1):
        image = io.BytesIO()
        _figure(part).savefig(image, format="png", dpi=110)
        made[f"part-{index}.png"] = image.getvalue()
        lines += [f"## {_text(name)}", "", *_part(part), "", f"![figure](part-{index}.png)", ""]
    return made | {"report.md": "\n".join(lines).encode()}


def _text(text: str) -> str:
    """A user's words, which Markdown must not read as markup."""
    return re.sub(r"([\\`*\[\]<>|#$&~]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]


def _number(value: float, relative: bool = False) -> str:
    return f"{value:+.1%}" if relative else f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"


def _interval(found: Sequence[float] | None, relative: bool = False) -> str:
    if found is None:
        return "–"
    mean, low, high = (_number(x, relative) for x in found)
    return mean if low == high else f"{mean} ({low} to {high})"


def describe_claim(claim: Results) -> tuple[str, str, str]:
    """What is measured, the bound that it must keep, and what was found."""
    relative = claim["relative"] or "_change_" in claim["metric"]
    subject = f"{claim['metric']} of {claim['arm']}"
    subject += f", minus that of {claim['against']}" if claim["against"] else ""
    signs = ("≥", claim["at_least"]), ("≤", claim["at_most"])
    bounds = ", ".join(f"{sign} {_number(x, relative)}" for sign, x in signs if x is not None)
    return subject, bounds, _interval(claim["interval"], relative)


def _summary(results: Results) -> list[str]:
    rows = [
        [_text(claim["text"]), *map(_text, describe_claim(claim)), claim["verdict"]]
        for claim in results["claims"]
    ]
    return [
        f"# {_text(results['question'])}",
        "",
        f"**Verdict: {results['verdict']}.** Study {_text(results['study'])}, size "
        f"{_text(results['size'])}, on {'; '.join(results['devices'])}. Ranges are 95% intervals "
        "over seeds, and differences are paired by seed. `results.json` has every run and setting.",
        *["A smoke size only shows that the study runs."] * (results["size"] == "smoke"),
        "",
        *(_table(("Claim", "Measure", "Bound", "Found", "Verdict"), rows) if rows else []),
        "",
    ]


def _part(part: Results) -> list[str]:
    def row(name: str, arm: Results) -> list[str]:
        at_edge = len(arm["search"]) > 1 and arm["rate"] in (part["rates"][0], part["rates"][-1])
        rate = f"{arm['rate']:g}" + " (edge)" * at_edge
        cells = [_interval(x, "_change_" in metric) for metric, x in arm["intervals"].items()]
        label = _text(name) + f" ({arm['diverged']} diverged)" * bool(arm["diverged"])
        difference = _interval(arm["relative_difference"], relative=True)
        stable = f"{arm['highest_stable_rate']:g}" if arm["highest_stable_rate"] else "–"
        rates = [rate, stable] if arm["curve"][0] else ["–", "–"]
        return [label, cells[0], difference, *cells[1:], *rates]

    main, *others = map(_text, filter(None, (*part["metrics"], part["must_beat"])))
    header = "Arm", main, f"Against {_text(part['reference'])}", *others, "Rate", "Highest stable"
    searched_on = "training" if part["split"] == "train" else "validation"
    note = (
        f"{part['seeds']} seeds, scored on the {part['split']} split. Each arm took the best "
        f"of {', '.join(f'{rate:g}' for rate in part['rates'])}, by its {searched_on} "
        f"{_text(part['select'])} with seed 0; a stable rate comes within 10% of that."
    )
    if not part["counts"]:
        note += f" No arm clearly beats {_text(part['must_beat'])}, so this part decides nothing."
    return [note, "", *_table(header, (row(*item) for item in part["arms"].items()))]


def _figure(part: Results) -> Figure:
    arms, main = part["arms"], part["metrics"][0]
    figure = Figure(figsize=(12, max(3.4, 0.36 * len(arms))), layout="constrained")
    scores, curves, search = figure.subplots(1, 3)
    if part["varied"]:
        series: dict[str, Any] = {}
        for name, arm in arms.items():
            kind, value = part["points"][name]
            xs, ys = series.setdefault(kind, ([], []))
            xs.append(value)
            ys.append((arm["intervals"][main] or [float("nan")])[0])
        plots.lines(series, xlabel=part["varied"], ylabel=main, log="y", ax=scores)
    else:
        seeds = {name: arm["values"][main] for name, arm in arms.items()}
        plots.dots(seeds, label=f"{main}, each seed and their mean", ax=scores)
    trained = {name: arm for name, arm in arms.items() if arm["curve"][0]}
    losses = {name: tuple(arm["curve"]) for name, arm in trained.items()}
    plots.lines(losses, xlabel="step", ylabel="training loss", legend=False, ax=curves)
    tried = {name: tuple(zip(*arm["search"], strict=True)) for name, arm in trained.items()}
    ylabel = f"{'training' if part['split'] == 'train' else 'validation'} {part['select']}"
    plots.lines(tried, xlabel="learning rate", ylabel=ylabel, log="x", legend="outside", ax=search)
    search.set_xticks([], minor=True)
    search.set_xticks(part["rates"], [f"{rate:g}" for rate in part["rates"]])
    return figure
