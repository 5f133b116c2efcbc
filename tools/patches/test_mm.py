# Owner(s): ["module: sparse"]

import torch
from torch.testing import make_tensor
from torch.testing._internal.common_device_type import dtypes, instantiate_device_type_tests
from torch.testing._internal.common_utils import TestCase, parametrize, run_tests

LAYOUTS = [torch.sparse_csr, torch.sparse_csc, torch.sparse_coo]


class TestCsrMm(TestCase):
    @dtypes(torch.float32, torch.complex128)
    @parametrize("layout", LAYOUTS)
    def test_any_leading_dimension(self, device, dtype, layout):
        y, b, c = (make_tensor(90, 90, dtype=dtype, device=device, low=0, high=1) for _ in range(3))
        y = y[:50, :70].triu()
        a = y.to_sparse(layout=layout)
        for view in (lambda t: t, lambda t: t.T):
            right, addend = view(b)[3:73, 1:34], view(c)[:50, 2:35]
            expected = torch.addmm(addend, y, right, beta=2, alpha=3)
            self.assertEqual(a @ right, y @ right)
            self.assertEqual(torch.addmm(addend, a, right, beta=2, alpha=3), expected)
            self.assertEqual(torch.addmm(addend[0], a, right), torch.addmm(addend[0], y, right))
            out = view(torch.empty_like(c))[:50, 2:35]
            self.assertEqual(torch.addmm(addend, a, right, beta=2, alpha=3, out=out), expected)
            self.assertEqual(addend.addmm_(a, right, beta=2, alpha=3), expected)

    @parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
    def test_columns_beyond_32_bits(self, device, layout):
        cols = 2**31 + 8
        indices = torch.tensor([[0], [cols - 1]], device=device)
        a = torch.sparse_coo_tensor(indices, torch.tensor([3.0], device=device), (1, cols))
        b = torch.full((1, 2), 5.0, device=device).expand(cols, 2)
        self.assertEqual(a.to_sparse(layout=layout) @ b, torch.full((1, 2), 15.0, device=device))

    def test_bfloat16_rounds_once(self, device):
        ones = torch.ones(2, 4096, dtype=torch.bfloat16, device=device)
        self.assertEqual(ones.to_sparse_csr() @ ones.T, torch.full_like(ones[:, :2], 4096), atol=0, rtol=0)

    def test_two_sparse_operands_fall_back(self, device):
        y = torch.rand(3, 3, device=device)
        self.assertEqual((y.to_sparse_csr() @ y.to_sparse_csr()).to_dense(), y @ y)


instantiate_device_type_tests(TestCsrMm, globals(), only_for="cuda")

if __name__ == "__main__":
    run_tests()
