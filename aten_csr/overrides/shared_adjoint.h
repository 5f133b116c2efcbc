// The layers of a graph network multiply by one matrix, and each one's gradient needs its transpose.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/Stream.h>

#include <mutex>

#include "aten_csr/ops/compressed.h"

namespace aten_csr::overrides {

// Lets the products of one CSR tensor transpose it once in a backward pass. Nothing serves a later pass,
// before which the indices may have changed in place. The graph's nodes own it.
class SharedAdjoint final : public torch::CustomClassHolder {
 public:
  // Counts in one more product whose backward will call `get`. Null where sharing is not safe.
  static c10::intrusive_ptr<SharedAdjoint> join(const at::Tensor& sparse);

  // `a.adjoint()`, as CSR if another product will want it too.
  ops::Compressed get(const ops::Compressed& a);

  void release_resources() override { kept_.reset(); }

 private:
  struct Kept {
    ops::Compressed source, adjoint;
    c10::Stream stream;
  };

  // A product that the pass does not reach would leave the others waiting for it.
  void forget_after_pass();

  std::mutex mutex_;
  int64_t products_ = 0, waiting_ = 0;
  int pass_ = -1;
  std::optional<Kept> kept_;
};

}  // namespace aten_csr::overrides
