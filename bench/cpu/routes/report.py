"""The tables: each route against the best one and against dense attention, and a summary."""

from collections.abc import Mapping
from statistics import geometric_mean

from bench.cpu.routes.features import DECODING, FEATURES, Case
from tools.harness.report import Row, Tables

Seconds = Mapping[Case, Mapping[str, float]]  # by the route


def plain_case(case: Case) -> Case:
    """The one whose dense attention stands for this one's, since it has the same inputs."""
    if case.step == DECODING:
        return case._replace(feature="cache")
    return case if FEATURES[case.feature].dtype != "float32" else case._replace(feature="layout")


def _label(case: Case) -> str:
    return f"{case.feature}, {case.step}"


def _summary(slowness: Seconds, gains: Seconds) -> list[Row]:
    rows = list[Row]()
    for route in dict.fromkeys(route for own in slowness.values() for route in own):
        ratios = {case: own[route] for case, own in slowness.items() if route in own}
        worst = max(ratios, key=ratios.__getitem__)
        row: dict[str, str | float] = {
            "route": route,
            "time ÷ best": geometric_mean(ratios.values()),
            "at worst": ratios[worst],
            "worst case": _label(worst),
        }
        if gains:
            row["speed ÷ dense"] = geometric_mean(gains[case][route] for case in ratios)
        rows.append(row)
    return rows


def tables(ours: Seconds, dense: Seconds) -> Tables:
    details, summaries = Tables(), Tables()
    for size in dict.fromkeys(case.size for case in ours):
        times = {case: own for case, own in ours.items() if case.size == size and own}
        best = {case: min(own.values()) for case, own in times.items()}
        slowness = {
            case: {route: x / best[case] for route, x in own.items()} for case, own in times.items()
        }
        gains = {
            case: {route: dense[plain_case(case)][route] / x for route, x in own.items()}
            for case, own in times.items()
            if dense
        }
        details[f"Each route's time ÷ the best route's, {size} size"] = [
            {"case": _label(case), "best, ms": 1e3 * best[case], **own}
            for case, own in slowness.items()
        ]
        if gains:
            details[f"Each route's speed ÷ that of its dense attention, {size} size"] = [
                {"case": _label(case), **own} for case, own in gains.items()
            ]
        summaries[f"The routes, {size} size: geometric means"] = _summary(slowness, gains)
    return details | summaries
