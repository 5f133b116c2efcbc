// Argument checks that several operations share. `op` names the operation in messages.
#pragma once

#include <ATen/core/Tensor.h>

#include <initializer_list>

namespace aten_csr::ops {

// Null and undefined tensors are skipped.
using TensorRefs = std::initializer_list<const at::Tensor*>;

// The device that all of `tensors` are on. They must be strided.
c10::Device common_device(const char* op, TensorRefs tensors);

bool is_index_dtype(at::ScalarType dtype);
bool is_product_dtype(at::ScalarType dtype);

void check_same_dtype(const char* op, const at::Tensor& first, const at::Tensor& second);
void check_product_dtype(const char* op, at::ScalarType dtype);
void check_can_cast(at::ScalarType result, const at::Tensor& out);

// Refuses the overlaps that dense operators refuse. `out` may be `accumulator` itself, but is then not
// resized.
void check_output(const at::Tensor& out, at::IntArrayRef sizes, const at::Tensor* accumulator,
                  TensorRefs inputs);

// Whether `out` might share bytes with an input. Unlike `check_output`, it errs towards yes.
bool may_overlap(const at::Tensor& out, TensorRefs inputs);

}  // namespace aten_csr::ops
