"""Prints each comparison as it is measured, and plots them."""

from dataclasses import dataclass, field
from pathlib import Path


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


@dataclass
class Report:
    """The comparisons of one run."""

    ratios: dict[str, tuple[float, float]] = field(default_factory=dict)  # with their targets

    def row(self, work: str, ours: float, peer: str, theirs: float, target: float | None) -> None:
        """Times are in milliseconds. `target` is how many times as fast we mean to be."""
        ratio = theirs / ours
        line = f"{work:<46}{ours:>9.1f} ms  {peer:<24}{theirs:>9.1f} ms{ratio:>9.2f}x"
        if target:
            self.ratios[f"{work}\nbeside {peer}"] = ratio, target
            line += f"  target {target:.3g}x: {verdict(ratio >= target)}"
        print(line, flush=True)

    def plot(self, path: Path) -> None:
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        ratios, targets = zip(*self.ratios.values(), strict=True)
        figure = Figure((8, 1 + 0.45 * len(ratios)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(list(self.ratios), [ratio - 1 for ratio in ratios], 0.6, left=1)
        axes.bar_label(bars, [f"{ratio:.3g}x" for ratio in ratios], padding=4)
        axes.scatter(targets, list(self.ratios), 300, "black", "|", label="Target", zorder=3)
        axes.set(xscale="log", xlim=(0.2, 3 * max(*ratios, *targets)))
        axes.set_xlabel("The peer's time over mmstitch's: further right is faster")
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.tick_params("y", labelsize=8)
        axes.invert_yaxis()
        axes.legend(loc="lower right")
        with rc_context({"svg.fonttype": "none"}):
            figure.savefig(path, metadata={"Date": None})
