"""Published test functions for surrogate models. Parameter names follow the papers' symbols."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd


def compute_borehole_flow(
    rw: Any, r: Any, Tu: Any, Hu: Any, Tl: Any, Hl: Any, L: Any, Kw: Any
) -> Any:
    """Compute the water flow through a borehole, in m³/year.

    Source: Morris, Mitchell and Ylvisaker (1993), Technometrics 35(3).
    """
    log = np.log(r / rw)
    return 2 * np.pi * Tu * (Hu - Hl) / (log * (1 + 2 * L * Tu / (log * rw**2 * Kw) + Tu / Tl))


def compute_piston_cycle_time(M: Any, S: Any, V0: Any, k: Any, P0: Any, Ta: Any, T0: Any) -> Any:
    """Compute a piston's cycle time, in seconds.

    Source: Ben-Ari and Steinberg (2007), Quality Engineering 19(4).
    """
    force, gas = P0 * S + 19.62 * M - k * V0 / S, P0 * V0 * Ta / T0
    volume = S / (2 * k) * (np.sqrt(force**2 + 4 * k * gas) - force)
    return 2 * np.pi * np.sqrt(M / (k + S**2 * gas / volume**2))


def compute_otl_voltage(Rb1: Any, Rb2: Any, Rf: Any, Rc1: Any, Rc2: Any, beta: Any) -> Any:
    """Compute a push-pull circuit's midpoint voltage. Ben-Ari and Steinberg (2007)."""
    base, gain = 12 * Rb2 / (Rb1 + Rb2), beta * (Rc2 + 9)
    return ((base + 0.74) * gain + 11.35 * Rf + 0.74 * Rf * gain / Rc1) / (gain + Rf)


def compute_friedman(x1: Any, x2: Any, x3: Any, x4: Any, x5: Any) -> Any:
    """Compute the function of Friedman (1991), Annals of Statistics 19(1).

    Its noise term and irrelevant inputs are omitted.
    """
    return 10 * np.sin(np.pi * x1 * x2) + 20 * (x3 - 0.5) ** 2 + 10 * x4 + 5 * x5


RANGES: dict[Callable[..., Any], dict[str, tuple[float, float]]] = {
    compute_borehole_flow: {
        "rw": (0.05, 0.15),
        "r": (100, 50_000),
        "Tu": (63_070, 115_600),
        "Hu": (990, 1110),
        "Tl": (63.1, 116),
        "Hl": (700, 820),
        "L": (1120, 1680),
        "Kw": (9855, 12_045),
    },
    compute_piston_cycle_time: {
        "M": (30, 60),
        "S": (0.005, 0.02),
        "V0": (0.002, 0.01),
        "k": (1000, 5000),
        "P0": (90_000, 110_000),
        "Ta": (290, 296),
        "T0": (340, 360),
    },
    compute_otl_voltage: {
        "Rb1": (50, 150),
        "Rb2": (25, 70),
        "Rf": (0.5, 3),
        "Rc1": (1.2, 2.5),
        "Rc2": (0.25, 1.2),
        "beta": (50, 300),
    },
    compute_friedman: {f"x{number}": (0, 1) for number in range(1, 6)},
}


def sample_function(function: Callable[..., Any], row_count: int, seed: int = 0) -> pd.DataFrame:
    """Sample `row_count` inputs uniformly from RANGES, and add `function`'s value as "y"."""
    ranges = RANGES[function]
    low, high = np.transpose(list(ranges.values()))
    inputs = np.random.default_rng(seed).uniform(low, high, (row_count, len(ranges)))
    frame = pd.DataFrame(inputs, columns=list(ranges))
    return frame.assign(y=function(**frame))
