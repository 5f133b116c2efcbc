"""Finds an order of the rows in which neighbours share columns, and lays it out for the kernels.

Nothing here is timed or drawn from the global generator, so a pattern always gets the same order.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from .registration import ops

FEATURES, ROUND_TRIPS, LEAF_ROWS, SAMPLE_ROWS = 32, 3, 32, 256
# Fewer entries do not repay a further launch, fewer rows do not fill a GPU, and fewer columns stay cached in any order.
LEAST_ENTRIES, LEAST_LINES = 2**20, 2**16
# Shorter rows, on average, do not repay collecting entries and scattering results.
LEAST_ROW = {"cpu": 24, "cuda": 12}
# An order is judged on runs of rows with about this many entries.
RUN_ENTRIES = 2**16
# As in aten_csr/kernels/scheduled.h.
CHUNK_ENTRIES, LONG_ROW = 8, 128

Indices = tuple[Tensor, Tensor]


def embed(rows: Indices, columns: Indices) -> tuple[Tensor, Tensor]:
    """A point for each row and for each column: random features, averaged back and forth along the entries."""
    device, size = rows[1].device, (len(rows[0]) - 1, len(columns[0]) - 1)
    ones = torch.ones(len(rows[1]), dtype=torch.float32, device=device)
    generator = torch.Generator(device).manual_seed(0)
    of_columns = torch.randn(size[1], FEATURES, generator=generator, dtype=torch.float32, device=device)

    def spread(indices: Indices, points: Tensor) -> Tensor:
        points = normalize(ops.mm.default(*indices, ones, (len(indices[0]) - 1, len(points)), False, points))
        return normalize(points - points.mean(0))

    for _ in range(ROUND_TRIPS):
        of_rows = spread(rows, of_columns)
        of_columns = spread(columns, of_rows)
    return spread(rows, of_columns), of_columns


def bisect(points: Tensor) -> Tensor:
    """An order that keeps near points together: halves them again and again across their widest direction."""
    count = len(points)
    levels = max((count - 1) // LEAF_ROWS, 1).bit_length()
    # Some points stand in twice, so that all parts of a level have one size.
    order = torch.arange(-(-count >> levels) << levels, device=points.device)
    points = points[order % count]
    for level in range(levels):
        order = order.view(2**level, -1)
        parts = points[order]
        sample = parts[:, :: -(-order.shape[1] // SAMPLE_ROWS)]
        sample = sample - sample.mean(1, keepdim=True)
        power = normalize((sample.mT @ sample).flatten(1)).view(-1, FEATURES, FEATURES)
        for _ in range(4):  # Squaring the covariance leaves its leading eigenvector.
            power = power @ power
        order = order.gather(1, (parts * power.sum(1, keepdim=True)).sum(2).argsort(dim=1, stable=True))
    return order[order < count]


def take_rows(crow: Tensor, col: Tensor, rows: Tensor) -> Indices:
    """The indices of the matrix that consists of `rows`, as int32."""
    lengths = crow.diff()[rows].int()
    new_crow = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    entries = (crow[rows].int() - new_crow[:-1]).repeat_interleave(lengths)
    entries += torch.arange(len(entries), dtype=torch.int32, device=col.device)
    return new_crow, col.index_select(0, entries).int()


def could_help(col: Tensor, size: tuple[int, int]) -> bool:
    """Whether an order could help the matrix or its transpose, and int32 can number the work."""
    is_large = len(col) >= LEAST_ENTRIES and min(size) >= LEAST_LINES
    return is_large and not has_short_rows(col, min(size)) and len(col) + sum(size) < 2**29


def has_short_rows(col: Tensor, rows: int) -> bool:
    return len(col) < LEAST_ROW[col.device.type] * rows


def helps(crow: Tensor, col: Tensor, order: Tensor) -> bool:
    """Whether `order` brings rows with common columns together."""
    count = len(order)
    if has_short_rows(col, count):
        return False
    run = min(max(RUN_ENTRIES * count // len(col), 128), count)
    runs = min(count // run, 16)

    def distinct_share(rows: Tensor) -> float:
        starts, cols = take_rows(crow, col, rows[: count // runs * runs].view(runs, -1)[:, :run].flatten())
        owner = torch.repeat_interleave(starts[::run].diff().long())
        return len((owner << 32 | cols).unique()) / max(len(cols), 1)

    found, given = distinct_share(order), distinct_share(torch.arange(count, device=col.device))
    # Long rows that already share columns gain from the CUDA kernel alone, which keeps them in step.
    return found < 0.85 * given or (col.is_cuda and len(col) >= LONG_ROW * count and found < min(1.05 * given, 0.6))


def schedule(crow: Tensor, order: Tensor, like: Tensor | None = None) -> Tensor:
    """What aten_csr/backend/scheduled.h takes to visit the rows in `order`. It has the shape of `like`, if given."""
    return order.int() if order.is_cpu else work_items(crow, order, like)


def work_items(crow: Tensor, order: Tensor, like: Tensor | None = None) -> Tensor:
    """The WorkItems and then the RowPieces of aten_csr/kernels/scheduled.h."""
    count, lengths = len(order), crow.diff().long()[order]
    mean = int(crow[-1]) // count
    longest = mean * 5 // 4 + 56
    while True:
        # One warp joins a row's pieces, so the pieces of a hub grow as fast as their number.
        cuts = (-(-lengths // lengths.sqrt().long().clamp(min=longest))).clamp(min=1)
        piece_count = int(cuts[cuts > 1].sum())
        room = piece_count if like is None else (len(like) - count) // 2
        if piece_count <= room:
            break
        longest *= 2

    owner = torch.repeat_interleave(cuts)
    index = torch.arange(len(owner), device=crow.device)
    row, turn, turns = order[owner], index - (cuts.cumsum(0) - cuts)[owner], cuts[owner]
    number = (turns > 1).cumsum(0) - 1
    target = torch.where(turns > 1, count + number, row)
    items = torch.stack([target, crow[row] + turn * CHUNK_ENTRIES, crow[row + 1]], 1)
    pieces = torch.stack([row, number - turn, number - turn + turns], 1)[turns > 1]

    result = crow.new_zeros((count + 2 * room, 3), dtype=torch.int32)
    result[:, 0] = -1
    # Equally long items keep in step, and end together. The longer they are, the wider it pays to sort.
    # Short ones are sorted as one at the end of the list, so that no straggler starts last.
    window = index // 1024 if mean >= LONG_ROW else index.clamp(max=len(index) - 2**15) // 256
    result[: len(items)] = items[((window << 32) - lengths[owner] // turns).argsort(stable=True)]
    result[count + room :][:piece_count] = pieces
    return result
