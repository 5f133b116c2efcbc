"""Patterns aimed at the places where a kernel divides its work."""

import torch

from .matrices import csr, from_lengths, random_sparse, whole_numbers


def tile_size(dtype, device):
    """The elements of the widest tile that writes a dense result, on the CPU or an H100."""
    return (40 * 1024 - 256 if device == "cuda" else 32 * 1024) // dtype.itemsize


def tile_shapes(dtype, device):
    """Shapes around the borders of the tiles that write a dense result: whole rows, or pieces of one."""
    tile = tile_size(dtype, device)
    narrow = [(rows, cols) for cols in (1, 3, 16, 33) for rows in (1, 1031)]
    several_rows = [(515, tile // 256 + step) for step in (-1, 0, 1)] + [(37, 1001), (7, tile // 3)]
    around_one_row = [(3, size + step) for size in (tile // 2, tile) for step in (-1, 0, 1)]
    return [*narrow, *several_rows, *around_one_row, (2, 2 * tile), (5, 3 * tile + 5), (1, 9 * tile - 3)]


def from_rows(rows, cols, dtype=torch.float32, index_dtype=torch.int64):
    """A CSR matrix from each row's columns, in the order given."""
    rows = [torch.as_tensor(row, dtype=torch.int64) for row in rows]
    crow = torch.tensor([0, *map(len, rows)]).cumsum(0)
    return csr(crow, torch.cat(rows), whole_numbers([crow[-1]], dtype), (len(rows), cols), index_dtype=index_dtype)


def untidy_rows(cols, border):
    """Rows that are sorted but for one flaw, near column `border` or where a group of threads ends."""
    full, thin = torch.arange(cols), torch.arange(0, cols, 7)
    yield "reversed", thin.flip(0)
    yield "last column first", thin.roll(1)
    yield "first column last", thin.roll(-1)
    yield "two sorted halves", torch.cat([thin[::2], thin[1::2]])
    yield "the same row twice", torch.cat([thin, thin])
    yield "two entries, descending", [cols - 1, 0]
    yield "one column, forty times", [border] * 40
    yield "both ends repeated", [0, 0, cols - 1, cols - 1]
    yield "far repeat", [0, border, cols - 1, 0]
    yield "more entries than columns", torch.cat([full, full, full]).sort().values
    stray = thin.clone()
    stray[len(thin) // 2] = 1
    yield "one stray in the middle", stray
    for at in sorted({1, 32, 256, 1024, border, border + 1, cols - 1} & set(range(1, cols))):
        swapped, repeated = full.clone(), full.clone()
        swapped[at - 1], swapped[at], repeated[at] = at, at - 1, at - 1
        yield f"entries {at - 1} and {at} swapped", swapped
        yield f"entry {at} repeats the one before", repeated


def _ends_on_cuts(step, count_rows):
    """Rows that end at each multiple of `step`, counted in entries or in rows plus entries."""
    return [step - count_rows] * 5 + [2 * step - count_rows, 0, step - 2 * count_rows, 3 * step, 1]


# Row lengths and column count.
PRODUCT_PATTERNS = {
    "one entry": lambda: ([1], 1),
    "no entries": lambda: ([0] * 700, 9),
    "one per row": lambda: ([1] * 3001, 77),
    "short rows": lambda: (torch.randint(9, (1500,)), 300),
    "rising rows": lambda: (range(140), 139),
    "long rows": lambda: (torch.randint(300, 700, (24,)), 1000),
    "power law": lambda: ((4000 / (torch.randperm(1000) + 1.0) ** 1.2).long(), 4000),
    "only a long row": lambda: ([9001], 9001),
    "long rows side by side": lambda: ([2, 3000, 3001, 2999, 0, 3000, 1], 3001),
    "long first and last rows": lambda: ([4100] + [2] * 500 + [4099], 4100),
    "one huge row": lambda: ([3] * 50 + [250_001] + [0, 2] * 50, 250_001),
    "runs of empty rows": lambda: ([0] * 3000 + [5, 2500] + [0] * 2500 + [1] + [0] * 2100, 2500),
    "mostly empty rows": lambda: ([0] * 100_000 + [40] + [0] * 100_000 + [3], 40),
    "rows that end on an entry cut": lambda: ([n for s in (32, 128, 256, 512) for n in _ends_on_cuts(s, 0)], 1536),
    "rows that end on a path cut": lambda: ([n for s in (512, 256, 128, 32) for n in _ends_on_cuts(s, 1)], 1536),
    "rows of 1023": lambda: ([1023] * 9, 1023),
    "rows of 2047 and 2048": lambda: ([2047, 2047, 2048, 2048, 4096], 4096),
    "pruned weight": lambda: (torch.randint(60, 80, (3300,)).index_fill(0, torch.tensor([5, 6, 3299]), 500), 512),
    "many rows": lambda: (torch.randint(5, (150_000,)), 1000),
}


def product_pattern(name, **options):
    lengths, cols = PRODUCT_PATTERNS[name]()
    return from_lengths(list(lengths) if isinstance(lengths, range) else lengths, cols, **options)


def skewed_batch(count, **options):
    """A batch whose matrices have their one long row in different places."""
    lengths = torch.tensor([2600] + [0] * 20 + [3] * 60)
    matrices = [from_lengths(lengths.roll(40 * i), 2600, **options) for i in range(count)]
    components = zip(*((a.crow_indices(), a.col_indices(), a.values()) for a in matrices))
    return csr(*(torch.stack(part) for part in components), (count, len(lengths), 2600))


def fills(rows, cols, **options):
    """A thin, a full and an untidy matrix of one shape."""
    yield "thin", random_sparse(rows, cols, 0.03, **options)
    yield "full", random_sparse(rows, cols, 1.0, **options)
    yield "duplicates", random_sparse(rows, cols, 0.2, order="duplicates", **options)
