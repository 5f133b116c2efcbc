// What a function needs to stand in for one of ATen's kernels. table.cpp lists them all.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

namespace c10 {
class OperatorHandle;
}

namespace aten_csr::overrides {

// The operator's results. None means that the handler declines, having changed nothing.
using Results = c10::SmallVector<at::Tensor, 2>;

// One call of an ATen operator. The arguments are in the schema's order, defaults and `out` included.
struct Call {
  const c10::OperatorHandle& op;
  c10::DispatchKey key;
  c10::ArrayRef<c10::IValue> arguments;

  const c10::IValue& operator[](size_t position) const { return arguments[position]; }
  const at::Tensor& tensor(size_t position) const { return arguments[position].toTensor(); }
  c10::Scalar scalar(size_t position) const { return arguments[position].toScalar(); }

  // Calls the operator anew, from the top of the dispatcher.
  Results again(std::vector<c10::IValue> new_arguments) const;
};

using Handler = Results(const Call& call);

// Where an operator puts its result: in a new tensor, in its first argument, or in its last.
enum class Target { New, Self, Out };

template <Target target>
const at::Tensor* target_of(const Call& call) {
  if (target == Target::New) return nullptr;
  return &call.tensor(target == Target::Self ? 0 : call.arguments.size() - 1);
}

}  // namespace aten_csr::overrides
