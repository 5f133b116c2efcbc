// Puts the table into PyTorch's dispatcher, takes it out again, and counts the calls.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>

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

// One operator on one dispatch key.
struct Slot {
  Keys kind;
  DispatchKey key;
  Counter* counter;
  std::vector<Handler*> handlers;
  std::optional<c10::SafeKernelFunction> original;
  bool counts_fallbacks = false;
};

class Kernel final : public c10::OperatorKernel {
 public:
  explicit Kernel(Slot slot) : slot_(std::move(slot)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    Results results = handle({op, slot_.key, torch::jit::last(*stack, count)});
    if (results.empty()) return fall_back(op, keys, stack);
    torch::jit::drop(*stack, count);
    for (at::Tensor& result : results) stack->emplace_back(std::move(result));
  }

 private:
  Results handle(const Call& call) const {
    Results results;
    try {
      for (Handler* handler : slot_.handlers) {
        if (results = handler(call); !results.empty()) break;
      }
    } catch (...) {
      ++slot_.counter->hits;
      throw;
    }
    if (!results.empty()) ++slot_.counter->hits;
    return results;
  }

  void fall_back(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) const {
    if (slot_.counts_fallbacks) ++slot_.counter->fallbacks;
    if (slot_.original) return slot_.original->callBoxed(op, keys, stack);
    TORCH_CHECK_NOT_IMPLEMENTED(
        slot_.kind == kAutocast, "Could not run '", op.operator_name(), "' with arguments from the '",
        slot_.key, "' backend: neither PyTorch nor torch_csr takes these layouts, shapes or dtypes");
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, slot_.key), stack);
  }

  const Slot slot_;
};

// Swallows the dispatcher's notice that a kernel is being overridden.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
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

std::optional<c10::SafeKernelFunction> original_kernel(const std::string& op_name, Keys kind,
                                                       DispatchKey key) {
  const size_t dot = op_name.find('.');
  const std::string name = "aten::" + op_name.substr(0, dot);
  const std::string overload = dot == std::string::npos ? "" : op_name.substr(dot + 1);
  const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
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
      const std::pair<std::string, DispatchKey> where(row.op, key);
      if (slots.count(where) == 0) {
        slots.emplace(where,
                      Slot{kind, key, &state().counters[row.op], {}, original_kernel(row.op, kind, key)});
      }
      Slot& slot = slots.at(where);
      slot.handlers.push_back(row.handler);
      // A call that autograd or autocast passes on may yet reach our kernels.
      slot.counts_fallbacks |= row.counts_fallbacks && kind != kAutograd && kind != kAutocast;
    }
  }

  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto library =
      std::make_unique<torch::Library>(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  for (auto& [where, slot] : slots) {
    auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(std::move(slot)));
    library->impl(where.first.c_str(), torch::dispatch(where.second, std::move(kernel)));
  }
  return library;
}

void set_overrides(bool enabled) {
  const std::lock_guard lock(state().mutex);
  if (enabled != (state().library != nullptr)) state().library = enabled ? install() : nullptr;
}

c10::Dict<std::string, c10::List<int64_t>> override_counters() {
  const std::lock_guard lock(state().mutex);
  c10::Dict<std::string, c10::List<int64_t>> counts;
  for (const Row& row : table()) {
    const Counter& counter = state().counters[row.op];
    counts.insert(row.op, c10::List<int64_t>({counter.hits.load(), counter.fallbacks.load()}));
  }
  return counts;
}

}  // namespace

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
