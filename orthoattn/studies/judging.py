"""From a study's measurements to its intervals, trends, winners and verdicts. It reads no run."""

import copy
import math

import numpy as np

from orthoattn.studies import statistics
from orthoattn.studies.grid import Grid, number
from orthoattn.studies.measures import STEP_SECONDS, cost, range_of
from orthoattn.studies.results import Results
from orthoattn.studies.statistics import Interval


def judge(results: Results) -> Results:
    results = copy.deepcopy(results)
    for part in results["parts"].values():
        _judge_part(part)
    for claim in results["claims"]:
        part = results["parts"][claim["part"]]
        found = claim["interval"] = _claimed(claim, part)
        verdict = statistics.verdict(found, claim["at_least"], claim["at_most"])
        claim["verdict"] = verdict if part["counts"] else "left out"
    return results | {"verdict": statistics.overall(x["verdict"] for x in results["claims"])}


def _judge_part(part: Results) -> None:
    grid, main, arms = Grid.of(part), part["metrics"][0], part["arms"]
    for label, arm in arms.items():
        against, values = grid.moved(label, arm=part["reference"]), arm["values"]
        arm["intervals"] = {k: statistics.interval(x, range_of(k)) for k, x in values.items()}
        compared = part, label, against, main, True
        paired = label != against and against in arms
        arm["relative_difference"] = _difference(*compared) if paired else None
        if is_timed(part):
            arm["at_equal_time"] = _at_equal_time(*compared) if paired else None
    part["counts"] = part["must_beat"] is None or any(_beats(part, arm) for arm in arms.values())
    pairs = [(arm, None) for arm in grid.arms]
    pairs += [(arm, part["reference"]) for arm in grid.arms if arm != part["reference"]]
    part["trends"] = [
        {"arm": arm, "against": against, "key": key, "interval": found}
        for key in grid.keys
        if len({grid.at(label)[key] for label in arms}) > 2
        for arm, against in pairs
        if (found := _trend(part, arm, against, main, key))
    ]
    winners = {name: _winner(part, among) for name, among in part.get("choose", {}).items()}
    part["winners"] = {name: winner for name, winner in winners.items() if winner}


def is_timed(part: Results) -> bool:
    """Whether its arms can be compared at equal time."""
    grid = Grid.of(part)
    several = any(len(grid.along(label, grid.budget)) > 1 for label in grid.points)
    return STEP_SECONDS in part["metrics"][1:] and several


def _beats(part: Results, arm: Results) -> bool:
    """Whether the main metric is better than the baseline, beyond the seeds' noise."""
    main = part["metrics"][0]
    lead = statistics.paired(arm["values"][main], arm["values"][part["must_beat"]], relative=False)
    return lead is not None and all(cost(main, end) < 0 for end in lead if end is not None)


def _claimed(claim: Results, part: Results) -> Interval | None:
    arm, against, metric = claim["arm"], claim["against"], claim["metric"]
    if claim.get("trend"):
        return _trend(part, arm, against, metric, claim["trend"])
    if not against:
        return part["arms"][arm]["intervals"][metric]
    compare = _at_equal_time if claim.get("equal_time") else _difference
    return compare(part, arm, against, metric, claim["relative"])


def _difference(
    part: Results, label: str, against: str, metric: str, relative: bool
) -> Interval | None:
    first, second = (part["arms"][x]["values"][metric] for x in (label, against))
    return statistics.paired(first, second, relative=relative, within=range_of(metric))


def _by_steps(part: Results, label: str, metric: str) -> dict[int, statistics.Values]:
    grid = Grid.of(part)
    arms = (part["arms"][x] for x in grid.along(label, grid.budget))
    return {arm["steps"]: arm["values"][metric] for arm in arms}


def _at_equal_time(
    part: Results, label: str, against: str, metric: str, relative: bool
) -> Interval | None:
    other = part["arms"][against]
    return statistics.at_equal_time(
        _by_steps(part, label, metric),
        part["arms"][label]["values"][STEP_SECONDS],
        other_steps=other["steps"],
        other_scores=other["values"][metric],
        other_seconds=other["values"][STEP_SECONDS],
        relative=relative,
    )


def _trend(part: Results, arm: str, against: str | None, metric: str, key: str) -> Interval | None:
    """Of an arm's metric, or of its ratio to another's. None unless all of it has logarithms."""
    grid = Grid.of(part)
    shared = [x for x in grid.arms[arm] if grid.moved(x, arm=against or arm) in grid.points]
    x = np.array([[number(x) for x in grid.points[label].values] for label in shared])
    y = np.array(
        [
            [part["arms"][grid.moved(label, arm=name)]["values"][metric] for label in shared]
            for name in filter(None, (arm, against))
        ],
        float,
    )
    if not (shared and np.isfinite(x).all() and (x > 0).all() and (y > 0).all()):
        return None
    budget = grid.keys.index(grid.budget) if grid.budget else None
    return statistics.trend(x, y[0] / y[1] if against else y[0], grid.keys.index(key), budget)


def _winner(part: Results, candidates: Results) -> Results | None:
    """The best at the largest budget or, if they were timed, in the fastest one's time for that."""
    main, labels = part["metrics"][0], Grid.of(part).arms
    scores = {arm: _by_steps(part, labels[arm][0], main) for arm in candidates}
    means = {
        arm: np.array(by_steps[max(by_steps)], float).mean() for arm, by_steps in scores.items()
    }
    if is_timed(part) and candidates:
        seconds = {x: np.mean(part["arms"][labels[x][0]]["values"][STEP_SECONDS]) for x in scores}
        time = min(max(scores[arm]) * seconds[arm] for arm in scores)
        for arm, by_steps in scores.items():
            steps, table = time / seconds[arm], np.array(list(by_steps.values()), float)
            means[arm] = math.nan
            if steps >= min(by_steps) and (table > 0).all():
                means[arm] = statistics.power_law(list(by_steps), table)(np.log(steps)).mean()
    ranked = {arm: float(mean) for arm, mean in means.items() if math.isfinite(mean)}
    if not ranked:
        return None
    best = min(ranked, key=lambda arm: cost(main, ranked[arm]))
    unranked = [arm for arm in candidates if arm not in ranked]
    return {"arm": best, "settings": candidates[best], "scores": ranked, "unranked": unranked}
