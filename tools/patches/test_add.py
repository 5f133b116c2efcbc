# Owner(s): ["module: sparse"]

import torch
from torch.testing import make_tensor
from torch.testing._internal.common_device_type import dtypes, instantiate_device_type_tests
from torch.testing._internal.common_utils import TestCase, parametrize, run_tests


class TestCsrAdd(TestCase):
    @dtypes(torch.int32, torch.float32, torch.complex128)
    @parametrize("layout", [torch.sparse_csr, torch.sparse_csc])
    def test_alpha_scales_the_second_operand(self, device, dtype, layout):
        x, y = (make_tensor(70, 300, dtype=dtype, device=device) for _ in range(2))
        a = y.triu().to_sparse(layout=layout)
        self.assertEqual(torch.add(x, a, alpha=2), x + 2 * y.triu())
        self.assertEqual(torch.add(a, x, alpha=2), y.triu() + 2 * x)

    def test_writes_only_the_window(self, device):
        y = torch.rand(5, 7, device=device).triu()
        whole, expected = torch.zeros(2, 9, 9, device=device)
        whole[2:7, 1:8].add_(y.to_sparse_csr())
        expected[2:7, 1:8] = y
        self.assertEqual(whole, expected)

    def test_promotes(self, device):
        x = torch.ones(3, 4, dtype=torch.bfloat16, device=device)
        y = torch.eye(3, 4, device=device)
        self.assertEqual(x.clone().add_(y.to_sparse_csr()), x.clone().add_(y))
        out = torch.full((3, 4), torch.nan, dtype=torch.float64, device=device)
        self.assertEqual(torch.add(x, (0 * y).to_sparse_csr(), out=out), x.double())

    def test_checks_devices(self, device):
        with self.assertRaisesRegex(RuntimeError, "Expected all tensors to be on the same device"):
            torch.eye(2) + torch.eye(2, device=device).to_sparse_csr()

    def test_two_sparse_operands_fall_back(self, device):
        y = torch.eye(3, device=device)
        self.assertEqual((y.to_sparse_csr() + y.to_sparse_csr()).to_dense(), 2 * y)


instantiate_device_type_tests(TestCsrAdd, globals(), only_for="cuda")

if __name__ == "__main__":
    run_tests()
