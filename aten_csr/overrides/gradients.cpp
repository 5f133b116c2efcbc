#include "aten_csr/overrides/gradients.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/where.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "aten_csr/ops/ops.h"
#include "aten_csr/ops/registration.h"
#include "aten_csr/overrides/handlers.h"
#include "aten_csr/overrides/sparse_tensor.h"

namespace aten_csr::overrides {
namespace {

// Whether two matrices of one shape list the same entries in the same order. Without `may_sync`, CUDA indices
// count as equal only if they are the same memory.
bool have_same_pattern(const ops::Compressed& a, const ops::Compressed& b, bool may_sync) {
  const auto same = [&](const at::Tensor& x, const at::Tensor& y) {
    if (x.sizes() != y.sizes() || x.scalar_type() != y.scalar_type() || x.device() != y.device())
      return false;
    if (x.const_data_ptr() == y.const_data_ptr() && x.strides() == y.strides()) return true;
    return (may_sync || x.is_cpu()) && x.equal(y);
  };
  return a.csc == b.csc && same(a.col, b.col) && (a.nnz() == 0 || same(a.crow, b.crow));
}

// Each entry's offset in the flattened [*batch, rows, cols].
at::Tensor flat_positions(const ops::Compressed& a) {
  ops::check_indices(a);
  const int64_t batch = c10::multiply_integers(a.batch);
  const at::Tensor crow = a.crow.reshape({batch, a.crow.size(-1)}).contiguous();
  const at::Tensor entries = at::arange(a.nnz(), crow.options()).repeat({batch, 1});
  const at::Tensor line = at::searchsorted(crow, entries, false, true).sub_(1);
  const at::Tensor plain = a.col.reshape({batch, a.nnz()}).to(at::kLong);
  const at::Tensor item = at::arange(batch, line.options()).unsqueeze(1);
  return (a.csc ? line.add(plain, a.cols) : plain.add(line, a.cols)).add_(item, a.rows * a.cols).flatten();
}

at::Tensor flat_positions_of_coo(const at::Tensor& coo) {
  const at::Tensor indices = coo.indices();
  at::Tensor positions = indices[0];
  for (int64_t dim = 1; dim < indices.size(0); ++dim) positions = indices[dim].add(positions, coo.size(dim));
  return positions;
}

// For each of the positions `wanted`, the sum of the `values` at that position of `held`. Where both lists
// have it equally often, the occurrences pair up in order instead. No size depends on the data, so nothing
// syncs.
at::Tensor look_up(const at::Tensor& wanted, const at::Tensor& held, const at::Tensor& values) {
  if (held.numel() == 0) return values.new_zeros(ops::joined(wanted.numel(), values.sizes().slice(1)));
  const auto count_below = [](const at::Tensor& sorted, const at::Tensor& keys) {
    return at::searchsorted(sorted, keys);
  };
  const auto count_up_to = [](const at::Tensor& sorted, const at::Tensor& keys) {
    return at::searchsorted(sorted, keys, false, true);
  };
  const auto per_entry = [&](const at::Tensor& flags) {
    return flags.view(ops::joined(flags.numel(), at::DimVector(values.dim() - 1, 1)));
  };
  const auto [keys, key_order] = wanted.sort(std::optional(true), 0);
  const auto [have, have_order] = held.sort(std::optional(true), 0);
  const at::Tensor sorted_values = values.index_select(0, have_order);
  const at::Tensor totals =
      values.new_zeros(values.sizes()).index_add(0, count_below(have, have), sorted_values);

  const at::Tensor first = count_below(have, keys), matches = count_up_to(have, keys).sub_(first);
  const at::Tensor first_key = count_below(keys, keys), repeats = count_up_to(keys, keys).sub_(first_key);
  const at::Tensor places = at::arange(keys.numel(), keys.options());
  const at::Tensor partner = first.add(places).sub_(first_key).clamp_max_(have.numel() - 1);
  const at::Tensor found = at::where(per_entry(matches.eq(repeats)), sorted_values.index_select(0, partner),
                                     totals.index_select(0, first.clamp_max(have.numel() - 1)));
  const at::Tensor place_of_entry = places.index_copy(0, key_order, places);
  return found.masked_fill(per_entry(matches.eq(0)), 0).index_select(0, place_of_entry);
}

// Whether a sum is autograd's own, of two gradients of a sparse tensor. A hook, the backward of a user's
// Function and a checkpoint's recomputation may add matrices for other reasons.
bool is_accumulated_gradient(const at::Tensor& dense, const at::Tensor& sparse) {
  const auto node = torch::autograd::get_current_node();
  if (!node || at::GradMode::is_enabled() || !(dense.is_floating_point() || dense.is_complex())) return false;
  const auto takes_sparse = [&](const torch::autograd::InputMetadata& input) {
    return (input.layout() == at::kSparseCsr || input.layout() == at::kSparseCsc) &&
           input.is_same_shape(sparse);
  };
  if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node.get())) {
    const at::Tensor& stored = leaf->variable.grad();
    return takes_sparse(node->input_metadata(0)) && (stored.is_same(dense) || stored.is_same(sparse));
  }
  const std::string name = node->name();
  const bool is_ours = name.find("aten_csr::") != std::string::npos || name == "_ValuesBackward";
  if (!is_ours && dynamic_cast<const torch::autograd::TraceableFunction*>(node.get()) == nullptr)
    return false;
  return std::any_of(node->next_edges().begin(), node->next_edges().end(), [&](const auto& edge) {
    return edge.is_valid() && takes_sparse(edge.function->input_metadata(edge.input_nr));
  });
}

// Each duplicate holds the whole gradient of its position, which a dense gradient must hold once.
Results add_to_dense_gradient(const at::Tensor& dense, const at::Tensor& sparse, const at::Tensor* out) {
  if (!is_compressed(sparse) || (out != nullptr && !is_strided(*out)) ||
      !is_accumulated_gradient(dense, sparse))
    return {};
  ops::Compressed a = arrays_of("add", sparse);
  const at::Tensor positions = flat_positions(a), sorted = std::get<0>(positions.sort());
  const at::Tensor repeats =
      at::searchsorted(sorted, positions, false, true).sub_(at::searchsorted(sorted, positions));
  a.values = a.values.div(repeats.view(ops::joined(a.col.sizes(), at::DimVector(a.dense_dim, 1))));
  if (out == nullptr) return {ops::add(dense, 1, a, 1)};
  ops::add_out(dense, 1, a, 1, *out);
  return {*out};
}

}  // namespace

bool is_final_gradient(const at::Tensor& grad) {
  return !at::GradMode::is_enabled() && is_plain(grad);
}

at::Tensor entry_gradients(const ops::Compressed& a, const at::Tensor& grad) {
  const int64_t batch_dim = a.batch.size();
  const at::DimVector sizes(a.values.sizes());
  if (is_compressed(grad) && grad.dense_dim() == a.dense_dim) {
    const ops::Compressed held = arrays_of("backward", grad);
    if (have_same_pattern(a, held, false)) {
      // Not the view that values() returns: PyTorch cannot take the real part of a view of a sparse tensor.
      return is_final_gradient(grad) ? held.values.detach() : grad.values().clone();
    }
    return look_up(flat_positions(a), flat_positions(held), grad.values().flatten(0, batch_dim)).view(sizes);
  }
  if (grad.layout() == at::kSparse && grad.dense_dim() == a.dense_dim) {
    const at::Tensor coo = grad.coalesce();
    return look_up(flat_positions(a), flat_positions_of_coo(coo), coo.values()).view(sizes);
  }
  const at::Tensor dense = is_strided(grad) ? grad : grad.to_dense();
  if (!is_final_gradient(dense)) {
    const at::DimVector flat =
        ops::joined(c10::multiply_integers(a.batch) * a.rows * a.cols, a.dense_sizes());
    return dense.reshape(flat).index_select(0, flat_positions(a)).reshape(sizes);
  }
  const ops::KernelScope scope;
  return ops::gather(a, dense);
}

// Autograd sums the gradients of a tensor that was used twice.
Results add_gradients(const Call& call, const at::Tensor* out) {
  const at::Tensor &left = call.tensor(0), &right = call.tensor(1);
  if (!is_in_backward_pass() || left.sizes() != right.sizes() || left.scalar_type() != right.scalar_type()) {
    return {};
  }
  if (is_strided(left) || is_strided(right)) {
    if (!call.scalar(2).equal(1)) return {};
    return is_strided(left) ? add_to_dense_gradient(left, right, out)
                            : add_to_dense_gradient(right, left, out);
  }
  if (!is_compressed(left) || !is_compressed(right)) return {};
  const ops::Compressed a = arrays_of("add", left), b = arrays_of("add", right);
  // Merging two patterns would sync as well.
  if (a.dense_dim != b.dense_dim || !have_same_pattern(a, b, true)) return {};
  if (out == nullptr) return {with_shared_pattern(a, a.values.add(b.values, call.scalar(2)))};
  a.values.add_(b.values, call.scalar(2));
  return {*out};
}

// The backward of sampled_addmm masks a sparse gradient, which PyTorch does through COO.
Results mask_gradient(const Call& call) {
  const at::Tensor &grad = call.tensor(0), &mask = call.tensor(1);
  if (!is_in_backward_pass() || !is_compressed(grad) || !is_compressed(mask) ||
      grad.sizes() != mask.sizes() || grad.device() != mask.device()) {
    return {};
  }
  const ops::Compressed pattern = arrays_of("sparse_mask", mask);
  return {with_copied_pattern(pattern, entry_gradients(pattern, grad).clone())};
}

// Autograd asks for a contiguous clone of a CSC leaf's gradient, which PyTorch refuses.
Results clone_gradient(const Call& call) {
  const at::Tensor& grad = call.tensor(0);
  if (!is_in_backward_pass() || grad.layout() != at::kSparseCsc ||
      call[1].toOptional<at::MemoryFormat>() != at::MemoryFormat::Contiguous)
    return {};
  return {stored_gradient(arrays_of("clone", grad))};
}

}  // namespace aten_csr::overrides
