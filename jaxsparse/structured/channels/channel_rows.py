"""Which rows of a layer's matrix each channel is."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxsparse.calibration.matrix_view import Layer, MatrixView
from jaxsparse.ir.positions import NONE
from jaxsparse.structured.channels.groups import ChannelGroup


class ChannelRows(NamedTuple):
    """Where a layer consumes one copy of a group.

    Attributes:
        group: The group's number.
        copy: The copy's.
        rows: `(channels, width)`: each channel's rows of the matrix.
        columns: Flags for the columns in which those rows are these channels.
    """

    group: int
    copy: int
    rows: np.ndarray
    columns: np.ndarray


def find_channel_rows(
    groups: Sequence[ChannelGroup], views: Mapping[str, MatrixView]
) -> dict[Layer, list[ChannelRows]]:
    """Where each of these layers consumes the groups."""
    found: dict[Layer, list[ChannelRows]] = collections.defaultdict(list)
    for number, group in enumerate(groups):
        for (path, axis), labels in group.labels.items():
            if path not in views or axis not in views[path].axes.inputs:
                continue
            for index in range(views[path].num_slices):
                own = _rows_in_slice(number, group.size, labels, views[path], index)
                found[Layer(path, index)].extend(own)
    return found


def _rows_in_slice(
    group: int, size: int, labels: np.ndarray, view: MatrixView, index: int
) -> Iterator[ChannelRows]:
    """The copies of a group that one slice of a weight reads. A label is copy × size + channel."""
    outputs = view.matrix_shape[1]
    if all(labels.shape[axis] == 1 for axis in view.axes.outputs):  # One column stands for all.
        shape = [1 if axis in view.axes.outputs else n for axis, n in enumerate(view.shape)]
        view = MatrixView(tuple(shape), view.axes)
    matrix = view.take_on_host(np.broadcast_to(labels, view.shape), index)
    patterns, pattern_of_column = np.unique(matrix, axis=1, return_inverse=True)
    for number, pattern in enumerate(patterns.T):
        columns = np.broadcast_to(pattern_of_column.ravel() == number, outputs)
        by_label = np.argsort(pattern, kind="stable")
        for copy in np.unique(pattern[pattern != NONE] // size).tolist():
            rows = by_label[pattern[by_label] // size == copy].reshape(size, -1)
            yield ChannelRows(group, copy, rows, columns)
