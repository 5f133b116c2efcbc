# Owner(s): ["module: sparse"]

import torch
from torch.testing import make_tensor
from torch.testing._internal.common_device_type import dtypes, instantiate_device_type_tests
from torch.testing._internal.common_utils import TestCase, parametrize, run_tests


class TestCsrToDense(TestCase):
    @dtypes(torch.bool, torch.int16, torch.bfloat16, torch.float32, torch.complex128)
    @parametrize("layout", [torch.sparse_csr, torch.sparse_csc])
    def test_round_trip(self, device, dtype, layout):
        shapes = [((), (70, 300), ()), ((), (3, 20011), ()), ((2, 3), (5, 7), (4,)), ((), (0, 4), ())]
        for batch, matrix, inner in shapes:
            mask = (torch.rand(matrix, device=device) < 0.3).reshape(matrix + (1,) * len(inner))
            x = make_tensor(batch + matrix + inner, dtype=dtype, device=device, exclude_zero=True)
            x = x.masked_fill(~mask, 0)
            self.assertEqual(x.to_sparse(layout=layout, dense_dim=len(inner)).to_dense(), x, atol=0, rtol=0)

    @parametrize("index_dtype", [torch.int32, torch.int64])
    def test_keeps_subnormals_and_negative_zero(self, device, index_dtype):
        crow, col = (torch.tensor(i, dtype=index_dtype, device=device) for i in ([0, 2], [0, 1]))
        values = torch.tensor([1e-42, -0.0], device=device)
        x = torch.sparse_csr_tensor(crow, col, values, (1, 2)).to_dense()
        self.assertEqual(x.view(torch.int32)[0], values.view(torch.int32))

    def test_uninitialised_is_zero(self, device):
        # TestCase turns the checks on, and what torch.empty returns does not pass them.
        with torch.sparse.check_sparse_tensor_invariants(enable=False):
            a = torch.empty(3, 4, layout=torch.sparse_csr, device=device)
            a.crow_indices().fill_(-1)
            self.assertEqual(a.to_dense(), torch.zeros(3, 4, device=device))

    def test_blocks_fall_back(self, device):
        x = torch.eye(4, device=device)
        self.assertEqual(x.to_sparse_bsr((2, 2)).to_dense(), x)


instantiate_device_type_tests(TestCsrToDense, globals(), only_for="cuda")

if __name__ == "__main__":
    run_tests()
