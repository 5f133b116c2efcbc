// Fused attention, which only CUDA has. Elsewhere torch_csr composes it of other operations.
#pragma once

#include <array>

#include "aten_csr/backend.h"

namespace aten_csr {

enum class Score { Dot, Gat, GatV2 };

// attention_fused.py repeats these.
constexpr int64_t kMaxAttentionDepth = 256, kMaxAttentionHeads = 1 << 21;

// The dense operands are float32 or of a half type, and may be any views without a negative bit.
struct Attention {
  Sparse a;  // One pattern, whose rows and columns int32 can number.
  Score score;
  at::Tensor q, k, v;  // [heads, nodes, depth]. GAT's q and k have a depth of 1.
  at::Tensor weight;   // [heads, 1, depth], for GATv2.
  at::Tensor bias;     // [heads, nnz], or undefined.
  double factor;       // The scale of a dot product, or the negative slope.
  double dropout_p;
  at::Tensor seed;  // One int64, or undefined without dropout.
  // For the forward pass, if defined: the node that each row of `a` stands for, as int32.
  at::Tensor row_nodes;
};

// Results are fresh, with their heads innermost but for the depth: transposes of contiguous tensors.
namespace cuda {

at::Tensor attention(const Attention& call);

// The gradients of q, k, v, the weight if there is one, and the bias if it is wanted. `order` holds the
// position in `call.a` of each entry of `transpose`.
std::array<at::Tensor, 5> attention_backward(const Attention& call, const Sparse& transpose,
                                             const at::Tensor& order, const at::Tensor& grad,
                                             bool wants_bias);

}  // namespace cuda
}  // namespace aten_csr
