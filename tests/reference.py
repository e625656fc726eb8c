"""The outputs of peer software that `tests/data` holds."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np


def cases(name):
    """The cases of one file, with their scalars and strings as Python values."""
    with np.load(Path(__file__).parent / "data" / f"{name}.npz", allow_pickle=False) as file:
        found = [SimpleNamespace(index=index) for index in range(int(file["num_cases"]))]
        for key in file:
            if key.startswith("case"):
                case, field = key.split("/")
                value = file[key]
                setattr(found[int(case[4:])], field, value if value.ndim else value.item())
    return found
