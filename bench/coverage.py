"""Measure the empirical coverage of 90% prediction intervals: python -m bench.coverage FILE...

In each file, the last column is the target and the last quarter of the rows is the test set.
"""

import logging
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import bpgpu
from bench.markdown import print_heading, print_row


def measure_coverage(frame: pd.DataFrame) -> list[str]:
    """Return the test row count, and the coverage overall and per tercile of the predictions."""
    target, split_index = frame.columns[-1], 3 * len(frame) // 4
    model, test_frame = bpgpu.fit(frame[:split_index], target, seed=0), frame[split_index:]
    low, high = model.predict_interval(test_frame, 0.9)
    covered = test_frame[target].between(low, high).to_numpy()
    terciles = np.array_split(covered[np.argsort(model.predict(test_frame))], 3)
    return [f"{len(test_frame):,}", *(f"{subset.mean():.1%}" for subset in (covered, *terciles))]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print_heading("table", "test rows", "covered", "lowest third", "middle", "highest")
    for path in map(Path, sys.argv[1:]):
        table = pd.read_csv(path)
        if table.dtypes.iloc[-1].kind in "iuf":
            print_row(path.name.partition(".")[0], *measure_coverage(table))
