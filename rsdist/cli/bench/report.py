"""A benchmark's results as a table and as a plot."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rsdist.table import size_text


def title(report: Mapping[str, Any]) -> str:
    return "{ranks} ranks, {dtype}, {mode}, {backend} over {transport}".format(**report)


def table(report: Mapping[str, Any]) -> str:
    line = "{:<18}{:>10}{:>13}{:>13}{:>12}{:>12}{:>8}".format
    rows = [
        line(
            result["collective"],
            size_text(result["bytes"]),
            *(f"{result[key]:,.1f}" for key in ("median_us", "p99_us")),
            *(f"{result[key]:.3f}" for key in ("algbw_gb_s", "busbw_gb_s")),
            result["calls"],
        )
        for result in report["results"]
    ]
    head = line("collective", "size", "median us", "p99 us", "algbw GB/s", "busbw GB/s", "calls")
    return "\n".join([f"{title(report)}; results verified", head, *rows])


def plot(report: Mapping[str, Any], path: Path) -> None:
    """Latency and bus bandwidth against size, a line for each collective."""
    from matplotlib.figure import Figure

    figure = Figure((10, 4), layout="constrained")
    figure.suptitle(title(report))
    panels = {"median_us": "median latency (µs)", "busbw_gb_s": "bus bandwidth (GB/s)"}
    for axes, (key, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name in dict.fromkeys(row["collective"] for row in report["results"]):
            results = [row for row in report["results"] if row["collective"] == name]
            axes.plot([r["bytes"] for r in results], [r[key] for r in results], ".-", label=name)
        axes.set(xlabel="size", ylabel=label, yscale="log" if key == "median_us" else "linear")
        axes.set_xscale("symlog", base=2)
        axes.xaxis.set_major_formatter(lambda size, _: size_text(size))
        axes.locator_params(axis="x", numticks=7)
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)
