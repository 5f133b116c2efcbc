#include "aten_csr/backend/packed.h"

#include <c10/util/accumulate.h>

#include "aten_csr/ops/checks.h"
#include "aten_csr/ops/registration.h"

namespace aten_csr::ops {
namespace {

constexpr const char* kName = "PackedLinear";

Packed checked_tiles(const at::Tensor& mask, const at::Tensor& values, const at::Tensor& offsets,
                     at::IntArrayRef size) {
  TORCH_CHECK(values.scalar_type() == at::kBFloat16 || values.scalar_type() == at::kHalf, kName,
              ": the weight must be bfloat16 or float16, not ", values.scalar_type(),
              ". Convert the layer back with .bfloat16() or .half()");
  TORCH_CHECK(size.size() == 2 && size[0] >= 0 && size[1] >= 0, kName, ": no weight has shape ", size);
  const int64_t panels = size[0] / Packed::kTileRows + (size[0] % Packed::kTileRows > 0);
  const int64_t steps = size[1] / Packed::kTileCols + (size[1] % Packed::kTileCols > 0);
  TORCH_CHECK(mask.scalar_type() == at::kLong && mask.sizes().equals({panels, steps, Packed::kLanes}) &&
                  offsets.scalar_type() == at::kLong && offsets.sizes().equals({panels * steps + 1}) &&
                  values.dim() == 1 && values.numel() % 8 == 0,
              kName, ": the mask, values and offsets are not those of a weight of shape ", size);
  const bool is_aligned =
      values.is_contiguous() && reinterpret_cast<uintptr_t>(values.const_data_ptr()) % 16 == 0;
  return {mask.contiguous(), is_aligned ? values : values.clone(at::MemoryFormat::Contiguous),
          offsets.contiguous(), size[0], size[1]};
}

at::Tensor packed_to_dense_op(const at::Tensor& mask, const at::Tensor& values, const at::Tensor& offsets,
                              at::IntArrayRef size) {
  const KernelScope scope;
  const c10::Device device = common_device(kName, {&mask, &values, &offsets});
  return ATEN_CSR_BACKEND(device, unpack)(checked_tiles(mask, values, offsets, size)).contiguous();
}

at::Tensor packed_linear_op(const at::Tensor& x, const at::Tensor& mask, const at::Tensor& values,
                            const at::Tensor& offsets, at::IntArrayRef size,
                            const std::optional<at::Tensor>& optional_bias) {
  const KernelScope scope;
  at::Tensor bias = optional_bias.value_or(at::Tensor());
  const c10::Device device = common_device(kName, {&x, &mask, &values, &offsets, &bias});
  const Packed a = checked_tiles(mask, values, offsets, size);
  TORCH_CHECK(x.dim() > 0 && x.size(-1) == a.cols, "expected an input of shape [..., ", a.cols, "], but got ",
              x.sizes());
  check_same_dtype(kName, x, values);
  if (bias.defined()) {
    check_same_dtype(kName, bias, values);
    TORCH_CHECK(bias.sizes().equals({a.rows}), kName, ": bias must have shape [", a.rows, "], not ",
                bias.sizes());
    bias = bias.contiguous();
  }
  const auto multiply = ATEN_CSR_BACKEND(device, packed_linear);
  if (x.dim() == 2) return multiply(a, x, bias);
  at::DimVector shape(x.sizes().slice(0, x.dim() - 1));
  const int64_t tokens = c10::multiply_integers(shape);
  shape.push_back(a.rows);
  return multiply(a, x.reshape({tokens, a.cols}), bias).view(shape);
}

}  // namespace

// Exported programs hold tiles beside these names, so another order of tiles needs other names.
ATEN_CSR_OPERATOR(NoDerivative, packed_to_dense_op,
                  "_packed_to_dense(Tensor mask, Tensor values, Tensor offsets, SymInt[2] size) -> Tensor")
ATEN_CSR_OPERATOR(PythonRule, packed_linear_op,
                  "_packed_linear(Tensor x, Tensor mask, Tensor values, Tensor offsets, SymInt[2] size, "
                  "Tensor? bias) -> Tensor")

}  // namespace aten_csr::ops
