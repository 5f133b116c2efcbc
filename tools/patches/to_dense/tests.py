import itertools

import torch
from torch.testing import make_tensor
from torch.testing._internal.common_device_type import dtypes
from torch.testing._internal.common_utils import TestCase, parametrize


class TestSparseCSR(TestCase):
    @parametrize("layout", [torch.sparse_csr, torch.sparse_csc])
    @dtypes(torch.bool, torch.int16, torch.bfloat16, torch.float32, torch.complex128)
    def test_to_dense_round_trip(self, device, dtype, layout):
        for batch, shape in itertools.product([(), (2, 3)], [(70, 301), (3, 20011), (9001, 1)]):
            x = make_tensor(batch + shape, dtype=dtype, device=device, exclude_zero=True)
            x = x.masked_fill(torch.rand(shape, device=device) < 0.7, 0)
            actual = x.to_sparse(layout=layout).to_dense()
            self.assertEqual(actual, x, atol=0, rtol=0)
            self.assertTrue(actual.is_contiguous())

    def test_to_dense_keeps_subnormals(self, device):
        x = torch.tensor([[1e-42, 0], [0, -1e-39]])
        self.assertEqual(x.to_sparse_csr().to(device).to_dense().cpu(), x, atol=0, rtol=0)
