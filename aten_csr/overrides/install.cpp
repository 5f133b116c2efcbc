// Puts the table into PyTorch's dispatcher, takes it out again, and counts the calls.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "aten_csr/backend/gpus.h"
#include "aten_csr/overrides/gates.h"
#include "aten_csr/overrides/table.h"

namespace aten_csr::overrides {
namespace {

using c10::DispatchKey;

constexpr std::pair<Keys, DispatchKey> kDispatchKeys[] = {
    {kStrided, DispatchKey::CPU},           {kCompressed, DispatchKey::SparseCsrCPU},
    {kAutograd, DispatchKey::AutogradCPU},  {kAutocast, DispatchKey::AutocastCPU},
#ifdef ATEN_CSR_WITH_CUDA
    {kStrided, DispatchKey::CUDA},          {kCompressed, DispatchKey::SparseCsrCUDA},
    {kAutograd, DispatchKey::AutogradCUDA}, {kAutocast, DispatchKey::AutocastCUDA},
    {kCudaCoo, DispatchKey::SparseCUDA},
#endif
};

struct Counter {
  std::atomic<int64_t> hits{0}, fallbacks{0};
};

// What we register for one operator on one dispatch key.
struct Slot {
  Keys kind;
  DispatchKey key;
  Counter* counter;
  std::vector<Handler*> handlers;
  std::optional<c10::SafeKernelFunction> original;
  bool counts_fallbacks = false, asks_pytorch_on_error = false, falls_back_wholly = false;
};

struct IgnoreWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

bool mentions(const c10::Error& error, const std::string& text) {
  return error.msg().find(text) != std::string::npos;
}

std::string describe_tensors(c10::ArrayRef<c10::IValue> arguments) {
  std::string text;
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensor() || !argument.toTensor().defined()) continue;
    const at::Tensor& t = argument.toTensor();
    text +=
        c10::str(text.empty() ? "" : ", ", t.layout(), " ", t.scalar_type(), t.sizes(), " on ", t.device());
  }
  return text;
}

bool lacks_kernels(c10::Device device) {
  if (!device.is_cuda()) return false;
#ifdef ATEN_CSR_WITH_CUDA
  const std::string& message = cuda::missing_kernels(device.index());
  if (message.empty()) return false;
  // PyTorch appends the source line, which must not become part of the command.
  TORCH_WARN_ONCE("This GPU keeps PyTorch's sparse kernels, because ", message, "\n");
#endif
  return true;
}

void reinstall();

// Set while one of PyTorch's kernels runs that must not reach ours through other operators of the table.
thread_local bool handlers_suspended = false;

// PyTorch's kernels trust indices and some sizes, so a call that we refused is repeated there with sparse
// operands that have no entries, and with a scratch output. Empty if no such arguments can be made.
c10::Stack harmless_arguments(const Call& call) try {
  c10::Stack stack;
  for (const c10::IValue& argument : call.arguments) {
    const at::Tensor* tensor =
        argument.isTensor() && argument.toTensor().defined() ? &argument.toTensor() : nullptr;
    if (tensor != nullptr && tensor->layout() != at::kStrided) {
      stack.emplace_back(at::zeros_like(*tensor));
    } else {
      stack.push_back(tensor != nullptr && tensor == call.out ? at::empty_like(*tensor) : argument);
    }
  }
  return stack;
} catch (const c10::Error&) {
  return {};
}

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(Slot slot, const c10::FunctionSchema& schema)
      : slot_(std::move(slot)),
        subtracts_(schema.name().rfind("aten::sub", 0) == 0),
        returns_bool_(schema.returns().front().type()->kind() == c10::TypeKind::BoolType) {
    for (size_t i = 0; i < schema.arguments().size(); ++i) {
      if (schema.is_mutable({c10::SchemaArgType::input, i})) out_position_ = i;
    }
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto outlives_reinstall = c10::intrusive_ptr<Kernel>::reclaim_copy(this);
    if (handlers_suspended) return fall_back(op, keys, stack);
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    const Call call{op, slot_.key, arguments, out_position_ ? &arguments[*out_position_].toTensor() : nullptr,
                    subtracts_};
    Results results;
    try {
      if (!is_on_other_gpu(arguments)) {
        for (Handler* handler : slot_.handlers) {
          if (results = handler(call); !results.empty()) break;
        }
      }
    } catch (const TryPyTorch& error) {
      ++slot_.counter->hits;  // A refusal counts as ours.
      if (!ask_pytorch(op, keys, stack, error)) throw;
      --slot_.counter->hits;
      ++slot_.counter->fallbacks;
      return;
    } catch (const c10::OutOfMemoryError&) {
      ++slot_.counter->hits;  // Programs catch this error by its type, so PyTorch's must not replace it.
      throw;
    } catch (const c10::Error& error) {
      ++slot_.counter->hits;
      if (slot_.asks_pytorch_on_error && !mentions(error, "Expected all tensors to be on the same device")) {
        IgnoreWarnings ignore;
        const c10::WarningUtils::WarningHandlerGuard no_warnings(&ignore);
        if (c10::Stack harmless = harmless_arguments(call); !harmless.empty())
          ask_pytorch(op, keys, &harmless, error);
      }
      throw;
    }
    if (results.empty()) {
      if (slot_.counts_fallbacks) ++slot_.counter->fallbacks;
      handlers_suspended = slot_.falls_back_wholly;
      const auto resume = c10::make_scope_exit([] { handlers_suspended = false; });
      return fall_back(op, keys, stack);
    }
    ++slot_.counter->hits;
    torch::jit::drop(*stack, arguments.size());
    for (at::Tensor& result : results) stack->emplace_back(std::move(result));
    if (returns_bool_) stack->back() = stack->back().toTensor().is_nonzero();
  }

 private:
  // Whether PyTorch's kernel takes a call that we refused. If it has an error of its own, and not just
  // "not implemented", that is raised with ours added.
  bool ask_pytorch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack,
                   const c10::Error& ours) const {
    handlers_suspended = true;
    const auto resume = c10::make_scope_exit([] { handlers_suspended = false; });
    try {
      fall_back(op, keys, stack);
      return true;
    } catch (const c10::NotImplementedError&) {
      return false;
    } catch (c10::Error& theirs) {
      if (mentions(ours, theirs.msg())) return false;
      theirs.add_context("torch_csr: " + ours.msg());
      throw;
    }
  }

  void fall_back(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) const {
    if (!slot_.original && slot_.kind == kAutocast) {
      return op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, slot_.key),
                                stack);
    }
    try {
      if (slot_.original) return slot_.original->callBoxed(op, keys, stack);
    } catch (const c10::Error& error) {
      // The kernel that we replaced was another library's, which has removed it since.
      if (mentions(error, "has been invalidated " + slot_.original->debug())) {
        reinstall();
        return op.redispatchBoxed(keys, stack);
      }
      // PyTorch's sparse kernels refuse some layouts by an assertion, which only asks for a bug report.
      if (!mentions(error, "INTERNAL ASSERT FAILED") || !mentions(error, "Sparse")) throw;
    }
    const size_t count = std::min(stack->size(), op.schema().arguments().size());
    TORCH_CHECK_NOT_IMPLEMENTED(false, "Could not run '", op.operator_name(), "' with arguments from the '",
                                slot_.key, "' backend: neither PyTorch nor torch_csr takes the tensors ",
                                describe_tensors(torch::jit::last(*stack, count)));
  }

  const Slot slot_;
  const bool subtracts_, returns_bool_;
  std::optional<size_t> out_position_;
};

struct State {
  std::mutex mutex;
  std::map<std::string, Counter> counters;
  std::unique_ptr<torch::Library> library;  // Destroying it brings the original kernels back.
};

// Never destroyed: at exit the dispatcher may be gone first.
State& state() {
  static State& instance = *new State;
  return instance;
}

c10::OperatorHandle find_operator(const std::string& name) {
  const size_t dot = name.find('.');
  const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name.substr(0, dot)).c_str(),
                                                        overload.c_str());
}

std::optional<c10::SafeKernelFunction> original_kernel(const c10::OperatorHandle& op, Keys kind,
                                                       DispatchKey key) {
  // An operator without an autocast rule has a fallthrough there, which cannot be called.
  const bool exists =
      kind == kAutocast ? op.hasKernelForDispatchKey(key) : op.hasComputedKernelForDispatchKey(key);
  if (!exists) return std::nullopt;
  return op.getComputedKernelForDispatchKey(key);
}

std::unique_ptr<torch::Library> install() {
  // Every original is captured first, since one registration can change what another key resolves to.
  std::map<std::pair<std::string, DispatchKey>, Slot> slots;
  for (const Row& row : table()) {
    for (const auto& [kind, key] : kDispatchKeys) {
      if ((row.keys & kind) == 0) continue;
      for (const char* op : row.ops) {
        const Slot fresh{kind, key, &state().counters[op], {}, original_kernel(find_operator(op), kind, key)};
        Slot& slot = slots.try_emplace({op, key}, fresh).first->second;
        slot.handlers.push_back(row.handler);
        // A call that autograd or autocast passes on may yet reach our kernels.
        if (kind == kAutograd || kind == kAutocast) continue;
        slot.counts_fallbacks |= (row.flags & kRarelyTaken) == 0;
        slot.falls_back_wholly |= (row.flags & kFallsBackWholly) != 0;
        slot.asks_pytorch_on_error |= (row.flags & kOursAlone) == 0;
      }
    }
  }

  IgnoreWarnings ignore;  // The dispatcher warns of each kernel that is overridden.
  const c10::WarningUtils::WarningHandlerGuard no_warnings(&ignore);
  auto library =
      std::make_unique<torch::Library>(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  for (auto& [where, slot] : slots) {
    auto kernel = torch::CppFunction::makeFromBoxedFunctor(
        std::make_unique<Kernel>(std::move(slot), find_operator(where.first).schema()));
    library->impl(where.first.c_str(), torch::dispatch(where.second, std::move(kernel)));
  }
  for (const auto& [kind, key] : kDispatchKeys) {
    if (kind == kAutograd) add_autograd_gates(*library, key);
  }
  add_composite_gates(*library);
  return library;
}

// The dispatcher shows only the newest kernel of an operator, so ours must go to find the one beneath.
void reinstall() {
  const std::lock_guard lock(state().mutex);
  if (state().library == nullptr) return;
  state().library = nullptr;
  state().library = install();
}

void set_overrides(bool enabled) {
  const std::lock_guard lock(state().mutex);
  if (enabled != (state().library != nullptr)) state().library = enabled ? install() : nullptr;
}

c10::Dict<std::string, c10::List<int64_t>> override_counters() {
  const std::lock_guard lock(state().mutex);
  c10::Dict<std::string, c10::List<int64_t>> counts;
  for (const Row& row : table()) {
    for (const char* op : row.ops) state().counters[op];
  }
  for (const auto& [op, counter] : state().counters) {
    counts.insert(op, c10::List<int64_t>({counter.hits.load(), counter.fallbacks.load()}));
  }
  return counts;
}

}  // namespace

bool is_on_other_gpu(Arguments arguments) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor()) {
      const at::Tensor& tensor = argument.toTensor();
      if (tensor.is_cuda() && lacks_kernels(tensor.device())) return true;
    } else if (argument.isDevice() ? lacks_kernels(argument.toDevice())
                                   : argument.isList() && is_on_other_gpu(argument.toListRef())) {
      return true;
    }
  }
  return false;
}

void count_hit(const c10::OperatorName& op) {
  const std::string name = c10::toString(op).substr(std::string_view("aten::").size());
  const std::lock_guard lock(state().mutex);
  ++state().counters[name].hits;
}

bool Call::returns_view() const {
  return out == nullptr && op.schema().returns().front().alias_info() != nullptr;
}

Results Call::again(std::vector<c10::IValue> new_arguments) const {
  op.callBoxed(new_arguments);
  Results results;
  for (c10::IValue& result : new_arguments) results.push_back(std::move(result).toTensor());
  return results;
}

TORCH_LIBRARY_FRAGMENT(aten_csr, m) {
  m.def("_set_overrides(bool enabled) -> ()", &set_overrides);
  m.def("_override_counters() -> Dict(str, int[])", &override_counters);
}

}  // namespace aten_csr::overrides
