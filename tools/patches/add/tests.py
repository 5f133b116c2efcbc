import itertools

import torch
from torch.testing import make_tensor
from torch.testing._internal.common_device_type import dtypes, largeTensorTest
from torch.testing._internal.common_utils import TestCase, parametrize


class TestSparseCSR(TestCase):
    @parametrize("layout", [torch.sparse_csr, torch.sparse_csc])
    @dtypes(torch.bool, torch.int8, torch.int64, torch.half, torch.bfloat16, torch.float32, torch.complex128)
    def test_add_dense_uneven_rows(self, device, dtype, layout):
        def whole_numbers(*shape):
            return make_tensor(shape, dtype=torch.int8, device=device, low=1, high=9).to(dtype)

        # Rows that are empty or full, and shorter or longer than what one CUDA block takes.
        for batch, (m, n) in itertools.product([(), (3,)], [(1, 1), (70, 301), (3, 40009), (9001, 3)]):
            density = torch.tensor([1, 0, 0.02, 0, 0.5], device=device).repeat(m)[:m, None]
            y = whole_numbers(*batch, m, n) * (torch.rand(m, n, device=device) < density)
            sparse = y.to_sparse(layout=layout)
            x = whole_numbers(*batch, m, n).tril()
            unaligned = whole_numbers(x.numel() + 1)[1:].view_as(x)
            for dense in (x, unaligned, x.mT.contiguous().mT, whole_numbers().expand_as(x)):
                expected = torch.add(dense, y, alpha=2)
                self.assertEqual(torch.add(dense, sparse, alpha=2), expected, atol=0, rtol=0)
                buffer = x.new_zeros(x.numel() + 2)
                torch.add(dense, sparse, alpha=2, out=buffer[1:-1].view_as(x))
                self.assertEqual(buffer, torch.nn.functional.pad(expected.flatten(), (1, 1)), atol=0, rtol=0)
            expected = unaligned + y
            self.assertEqual(unaligned.add_(sparse), expected, atol=0, rtol=0)

    @parametrize("index_dtype", [torch.int32, torch.int64])
    @dtypes(torch.int16, torch.bfloat16, torch.float32)
    def test_add_dense_unsorted_and_repeated_columns(self, device, dtype, index_dtype):
        # These break the invariants, which are not checked by default.
        for m, n, per_row in [(300, 50, 70), (3, 100003, 30000)]:
            crow = torch.arange(m + 1, dtype=index_dtype, device=device) * per_row
            col = torch.randint(n, (m, per_row), device=device)
            ones = torch.ones(m, per_row, dtype=dtype, device=device)
            sparse = torch.sparse_csr_tensor(
                crow, col.flatten().to(index_dtype), ones.flatten(), (m, n), check_invariants=False
            )
            x = torch.randint(9, (m, n), device=device).to(dtype)
            expected = x.scatter_add(1, col, ones)
            self.assertEqual(x + sparse, expected, atol=0, rtol=0)
            self.assertEqual(x.add_(sparse), expected, atol=0, rtol=0)

    @dtypes(torch.float32, torch.complex64)
    def test_add_dense_keeps_subnormals(self, device, dtype):
        x = torch.tensor([[1e-42, 0, 1e-42, 3e-38, 1e-42]], dtype=dtype)
        y = torch.tensor([[1e-42, 1e-40, 0, -2.5e-38, 1]], dtype=dtype)
        expected, sparse = x + y, y.to_sparse_csr().to(device)
        self.assertEqual((x.to(device) + sparse).cpu(), expected, atol=0, rtol=0)
        self.assertEqual(x.to(device).add_(sparse).cpu(), expected, atol=0, rtol=0)

    def test_add_dense_out_of_other_dtype(self, device):
        if self.device_type != "cuda":
            self.skipTest("only the CUDA kernel converts its result correctly")
        x = torch.ones(3, 4, device=device)
        for y in (torch.eye(3, 4, device=device), torch.zeros(3, 4, device=device)):
            out = torch.full((3, 4), torch.nan, dtype=torch.float64, device=device)
            self.assertEqual(torch.add(x, y.to_sparse_csr(), out=out), (1 + y).double())
            self.assertEqual(x, torch.ones_like(x))

    def test_add_dense_refuses_dense_dimensions(self, device):
        if self.device_type != "cuda":
            self.skipTest("only the CUDA kernel checks this")
        x = torch.ones(2, 3, 4, device=device)
        with self.assertRaisesRegex(RuntimeError, "dense dimensions"):
            x + x.to_sparse_csr(dense_dim=1)

    @largeTensorTest("6GB")
    def test_add_dense_64bit_offsets(self, device):
        if self.device_type != "cuda":
            self.skipTest("needs CUDA")
        n = 2**30 + 8
        crow, col = (torch.tensor(i, dtype=torch.int32, device=device) for i in ([0, 0, 1], [n - 1]))
        sparse = torch.sparse_csr_tensor(crow, col, torch.tensor([3], dtype=torch.int8, device=device), (2, n))
        x = torch.ones(2, n, dtype=torch.int8, device=device) + sparse
        self.assertEqual(x.add_(sparse)[1, -1], 7)
        x[1, -1] = 1
        self.assertEqual([bound.item() for bound in x.aminmax()], [1, 1])

    def test_add_dense_in_cuda_graph(self, device):
        if self.device_type != "cuda":
            self.skipTest("needs CUDA")
        x = torch.rand(40, 50, device=device).add_(1).triu_()
        sparse = x.to_sparse_csr()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            actual = x + sparse
        sparse.values().mul_(2)
        graph.replay()
        self.assertEqual(actual, 3 * x)
