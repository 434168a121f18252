"""The detector's evidence."""

from collections.abc import Mapping, Sequence

from .parts import EMPTY, LEAK, Figure, axis, chart


def influence(gaps: Sequence[Sequence[float]]) -> Figure:
    names = [str(number + 1) for number in range(len(gaps))]
    trace = {"type": "heatmap", "z": gaps, "x": names, "y": names, "xgap": 2, "ygap": 2, "showscale": False}
    trace |= {"colorscale": [[0, EMPTY], [1, LEAK]], "zmin": 0, "zmax": max(map(max, gaps)) or 1}
    trace |= {"texttemplate": "%{z:.2~g}", "hovertemplate": "%{y} moves a logit of %{x} by %{z:.3~g}<extra></extra>"}
    across = axis("moves the logits of example…", type="category", showgrid=False)
    down = axis("changing example…", type="category", autorange="reversed", showgrid=False)
    return chart([trace], 260, xaxis=across, yaxis=down)


def layers(changes: Mapping[str, float]) -> Figure:
    """The names are modules' paths, which come from transformers' code."""
    trace = {"type": "bar", "y": list(changes.values()), "customdata": list(changes), "marker": {"color": LEAK}}
    trace["hovertemplate"] = "%{customdata}: %{y:.2~g}<extra></extra>"
    return chart(
        [trace],
        260,
        xaxis=axis("modules, in the order they run"),
        yaxis=axis("relative change from alone", type="log", dtick=1),
    )
