import itertools

import torch
from torch.testing import make_tensor
from torch.testing._internal.common_device_type import dtypes, largeTensorTest
from torch.testing._internal.common_utils import TestCase


class TestSparseCSR(TestCase):
    @dtypes(torch.float32, torch.complex128)
    def test_coo_addmm_leading_dimensions(self, device, dtype):
        if self.device_type != "cuda":
            self.skipTest("needs cuSPARSE")

        def window(rows, cols, column_major):
            whole = make_tensor(90, 90, dtype=dtype, device=device, low=0, high=1)
            return (whole.T if column_major else whole)[1:, 3:][:rows, :cols]

        shapes = [(50, 70, 33), (50, 70, 1), (1, 70, 33), (50, 1, 33), (50, 70, 0)]
        for (m, k, n), b_order, c_order in itertools.product(shapes, [False, True], [False, True]):
            a, b, c = window(m, k, False).triu(), window(k, n, b_order), window(m, n, c_order)
            coo = a.to_sparse()
            expected = torch.addmm(c, a, b, beta=2, alpha=3)
            self.assertEqual(torch.addmm(c, coo, b, beta=2, alpha=3), expected)
            self.assertEqual(c.addmm_(coo, b, beta=2, alpha=3), expected)
            self.assertEqual(c.fill_(torch.nan).addmm_(coo, b, beta=0), a @ b)
            self.assertEqual(torch.hspmm(coo, b).to_dense(), a @ b)

    @dtypes(torch.float16, torch.bfloat16)
    def test_coo_mm_half(self, device, dtype):
        if self.device_type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
            self.skipTest("needs cuSPARSE on sm_80 or later")
        # Small integers, whose sums are exact in either type.
        a, b = (torch.randint(-1, 2, shape, device=device).to(dtype) for shape in [(50, 70), (70, 32)])
        self.assertEqual(a.to_sparse() @ b, a @ b, atol=0, rtol=0)

    def test_coo_addmm_single_row(self, device):
        if self.device_type != "cuda":
            self.skipTest("needs cuSPARSE")
        coo = torch.full((1, 1), 2.0, device=device).to_sparse()
        for b_strides, c_strides in itertools.product([(1, 1), (5, 1)], repeat=2):
            b, c = (torch.rand(5, device=device).as_strided((1, 5), s) for s in (b_strides, c_strides))
            expected = c + 2 * b
            self.assertEqual(c.addmm_(coo, b), expected)

    def test_coo_addmm_does_not_copy_windows(self, device):
        if self.device_type != "cuda" or torch.version.hip:
            self.skipTest("hipSPARSE is given column-major copies")
        coo = torch.eye(1024, device=device).to_sparse()
        b, c = (torch.ones(1024, 2048, device=device)[:, :1024] for _ in range(2))
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        c.addmm_(coo, b)
        self.assertLess(torch.cuda.max_memory_allocated(device) - before, b.nbytes // 2)
        self.assertEqual(c, 2 * b)

    def test_coo_addmm_checks_dtypes(self, device):
        if self.device_type != "cuda":
            self.skipTest("needs cuSPARSE")
        x = torch.eye(3, device=device)
        with self.assertRaisesRegex(RuntimeError, "to have the same dtype"):
            torch.addmm(x, x.half().to_sparse(), x.half())

    @largeTensorTest("9GB")
    def test_coo_addmm_64bit_indices(self, device):
        if self.device_type != "cuda" or torch.version.hip:
            self.skipTest("hipSPARSE is given 32-bit indices")
        k = 2**31 + 8
        coo = torch.sparse_coo_tensor([[0, 1], [1, k - 1]], [2.0, 3.0], (2, k), device=device)
        b = torch.zeros(k, 1, device=device)
        b[1], b[-1] = 5, 7
        self.assertEqual(coo @ b, torch.tensor([[10.0], [21.0]], device=device))
