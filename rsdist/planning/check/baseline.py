"""One device's results, how far rounding moves each, and which of them prove nothing."""

from typing import Any

import jax
import numpy as np

from rsdist.collectives.bits import is_key
from rsdist.planning.check.results import Row, as_wide, distance, last_bits, tolerance_of
from rsdist.planning.check.runs import Results, Run, on_host

# Samples of rounding. The first only shake the arguments, which is enough for most right steps.
_FIRST, _ENOUGH, _MOST = 3, 7, 27
_DROWNED = 0.25  # A tolerance from here on would pass most faults.


class Baseline:
    def __init__(self, run: Run, rtol: float | None) -> None:
        self.run, self.rtol, self._noise = run, rtol, list[dict[str, float]]()
        self._expected = {name: copies[0] for name, copies in run.results.items()}
        self._changes = self._errors(run([_other(x, seed) for seed, x in enumerate(run.arrays)]))
        self._given = [*map(on_host, run.arrays)]

    def compare(self, label: str, got: Results) -> list[Row]:
        errors = self._errors(got) | dict.fromkeys(got.keys() - self._expected.keys(), np.inf)
        for count in _FIRST, _ENOUGH, _MOST:
            for sample in range(len(self._noise), count if self.rtol is None else 0):
                self._noise.append(self._errors(self.run.shaken(sample + 1, sample >= _FIRST)))
            rows = [self._row(label, name, error) for name, error in errors.items()]
            # A few samples may all be small by chance. No number of them explains a gross error.
            wrong = [x for x in rows if x.differs]
            if not any(count == _FIRST or x.error < 100 * (x.tolerance or 1e-3) for x in wrong):
                break
        # NNX hands back all of its arguments, changed or not.
        return [x for x in rows if x.error or x.leaf[0] == "r" or not self._is_given(x.leaf, 0)]

    def _errors(self, got: Results) -> dict[str, float]:
        return {name: distance(got.get(name, []), x) for name, x in self._expected.items()}

    def _row(self, label: str, name: str, error: float) -> Row:
        if (x := self._expected.get(name)) is None:
            return Row(label, name, error, 0)
        noise = [min(each[name], 1e6) for each in self._noise]
        tolerance = tolerance_of(noise, x) if self.rtol is None else self.rtol
        notes = {
            "NaN or infinite": x.size and not np.isfinite(as_wide(x)).any(),
            "all zeros": not x.any(),
            "rounding would drown a fault": tolerance > _DROWNED,
            "within rounding of an argument": self._is_given(name, min(tolerance, _DROWNED)),
            "the same for other arguments": self._changes[name] <= min(last_bits(x), 1e-6),
        }
        return Row(label, name, error, tolerance, next((y for y in notes if notes[y]), ""))

    def _is_given(self, name: str, tolerance: float) -> bool:
        """As a weight is, whose update is too small for its type."""
        x = self._expected[name]
        return any(y.shape == x.shape and distance([y], x) <= tolerance for y in self._given)


def _other(x: Any, seed: int) -> Any:
    """Another argument that is as valid: symmetry, signs and the range of indices are kept."""
    if is_key(x):
        return jax.random.split(x.ravel()[0], x.shape)
    if last_bits(x := on_host(x)):
        factor = 0.8 + 0.03 * np.sin(997 * np.nan_to_num(abs(as_wide(x)), posinf=0))
        return np.asarray(as_wide(x) * factor + 0.01 * (not x.any()), x.dtype)
    shuffled = np.random.default_rng(seed).permutation(x.ravel()).reshape(x.shape)
    return np.asarray(shuffled if x.ndim else x + 1, x.dtype)
