// The kernels of backend/attention.h, for float32 and the half types.
#pragma once

#include "aten_csr/kernels/types.h"

namespace aten_csr::kernels {

enum class Score { Dot, Gat, GatV2 };

// The backward pass is `Rows`, and then `Columns` on the transpose.
enum class AttentionPass { Forward, Rows, Columns };

// A [heads, nodes, depth] view. Unless it holds GAT's scalars, each vector is a run of aligned packs.
struct NodeArray {
  char* data = nullptr;
  int64_t head_bytes = 0;
  uint32_t node_bytes = 0;
  int depth = 0;
};

// What `Rows` tells `Columns` of a row and head. The maximum and the sum stay apart, since their log-sum-exp
// would lose the sum beside a large score.
struct alignas(kPackBytes) RowSummary {
  float max, inverse_sum;
  float mean_grad;  // Of the weights, under those weights.
};

// [slabs, rows, 2^heads_log2], with the slabs of `Columns`, so that a slab's fill whole cache lines.
struct RowSummaries {
  RowSummary* data = nullptr;
  int64_t rows = 0;
  int heads_log2 = 0;

  ATEN_CSR_HOST_DEVICE RowSummary* at(uint32_t head, uint32_t row) const {
    return data + (((head >> heads_log2) * rows + row) << heads_log2) + (head & ((1 << heads_log2) - 1));
  }
};

// Heads, rows and columns each number under 2^31. A pass needs a head and a line to walk.
struct Attention {
  Dtype dtype = Dtype::Float;
  Score score = Score::Dot;
  int64_t heads = 0;
  NodeArray q, k, v;
  NodeArray weight;  // GATv2's, as one node.
  Strided bias;      // [heads, nnz], or null.
  float factor = 1;  // The scale of a dot product, or the negative slope.

  const int64_t* seed = nullptr;  // Null without dropout.
  uint32_t drop_below = 0;
  float keep_scale = 1;

  // For `Forward` on a reordered pattern: the node that each row stands for, at most `last_node`. Or null.
  const uint32_t* row_nodes = nullptr;
  uint32_t last_node = 0;

  NodeArray out;  // In the backward pass, its gradient.
  NodeArray q_grad, k_grad, v_grad;
  NodeArray weight_grad;  // Each column's term, in float32.
  Strided bias_grad;      // May be null.
  RowSummaries summaries;
  IndexArray order;  // The position of each entry of the transpose.
};

// A row's end on the merge path, where an entry counts 1. It costs about as much as a step of entries.
constexpr int kAttentionRowWeight = 4;
constexpr int kLargestAttentionTile = 4096;

// 2^lanes_log2 threads share a head, with `packs` packs of each vector apiece. A group of 2^group_log2
// threads takes the same entries and covers one slab of the heads. A block takes `tile` of the merge path.
struct AttentionLaunch {
  int packs, lanes_log2, group_log2, tile;
  int64_t tiles, slabs;

  ATEN_CSR_HOST_DEVICE int heads_log2() const { return group_log2 - lanes_log2; }  // Of a slab.
  // The threads of all the blocks' first groups.
  int64_t seam_threads() const { return tiles * slabs << group_log2; }
};

// `a` is the pattern that the pass walks.
AttentionLaunch configure_attention(const Attention& p, const Csr& a, const Queue& queue);

size_t attention_workspace_bytes(const Attention& p, AttentionPass pass, const AttentionLaunch& config);

void attention(const Attention& p, AttentionPass pass, const Csr& a, const AttentionLaunch& config,
               void* workspace, const Queue& queue);

}  // namespace aten_csr::kernels
