// The arithmetic of attention's three passes. Each walks the lines of a pattern: `open` loads a line's own
// operands, `add` gathers a step of its entries into a `Partial`, and `write` stores a finished one.
//
// With weights w = softmax(scores), dropout's factors f and g = f * (out_grad . v), a score's gradient is
// w * (g - mean_grad), where mean_grad is the row's sum of w * g.
#pragma once

#include <cfloat>

#include "aten_csr/kernels/attention_scores.cuh"

namespace aten_csr::kernels {

// `__expf` without its care for subnormal results.
__device__ __forceinline__ float fast_exp(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
  return power;
}

// The upper half of SplitMix64's output number `counter`. attention_fused.py repeats it.
__device__ __forceinline__ uint32_t random_bits(uint64_t seed, uint64_t counter) {
  uint64_t z = seed + counter * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  return (z ^ z >> 27) * 0x94d049bb133111eb >> 32;
}

template <int kSize>
struct Sums {
  float sums[kSize] = {};

  __device__ __forceinline__ void merge(const Sums& other) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) sums[j] += other.sums[j];
  }
};

// An online softmax: sums of terms that are weighted by exp(score - max), and the `total` of those weights.
template <int kSize>
struct SoftmaxSums {
  float max = -FLT_MAX;  // Finite, so that a score of -inf gets the weight 0 and not NaN.
  float total = 0, sums[kSize] = {};

  __device__ __forceinline__ void raise_max(float score) {
    const float raised = fmaxf(max, score), shrink = fast_exp(max - raised);
    max = raised;
    total *= shrink;
#pragma unroll
    for (float& sum : sums) sum *= shrink;
  }

  // Turns scores into weights, and counts them in.
  template <int kCount>
  __device__ __forceinline__ void weigh(float (&scores)[kCount]) {
    float largest = scores[0];
#pragma unroll
    for (int u = 1; u < kCount; ++u) largest = fmaxf(largest, scores[u]);
    raise_max(largest);
#pragma unroll
    for (float& score : scores) total += score = fast_exp(score - max);
  }

  __device__ __forceinline__ void merge(const SoftmaxSums& other) {
    raise_max(other.max);
    const float shrink = fast_exp(other.max - max);
    total = fmaf(other.total, shrink, total);
#pragma unroll
    for (int j = 0; j < kSize; ++j) sums[j] = fmaf(other.sums[j], shrink, sums[j]);
  }

  // Divides the sums by the total, whose inverse it returns. Without any weight they stay 0.
  __device__ __forceinline__ float normalize() {
    const float inverse = total == 0 ? 0 : __fdividef(1, total);
#pragma unroll
    for (float& sum : sums) sum *= inverse;
    return inverse;
  }
};

// `size` consecutive entries of one line, from `first` on, and their staged indices.
struct Step {
  const uint32_t* nodes;
  int size;
  int64_t first;
};

// The entries of a step, and the blocks that a multiprocessor holds. Long steps keep more loads in flight,
// but take registers, as do wide vectors, GATv2's weight, and a bias or dropout (kPerEntry).
struct PassTuning {
  int step, blocks;
};

template <typename Score, bool kPerEntry>
constexpr PassTuning tuning_of(AttentionPass pass) {
  constexpr int kKeySize = Score::Key::kSize;
  if (sizeof(typename Score::Value) > kPackBytes)
    return {2, pass == AttentionPass::Forward || kKeySize == 1 ? 3 : 2};
  const bool is_plain_dot = !kPerEntry && !Score::kHasWeight && kKeySize > 1;
  if (pass == AttentionPass::Forward) return {4, 3};
  if (pass == AttentionPass::Rows)
    return is_plain_dot ? PassTuning{8, 2} : kKeySize <= 4 ? PassTuning{3, 3} : PassTuning{4, 2};
  return kKeySize == 1 ? PassTuning{3, 3} : PassTuning{is_plain_dot && kKeySize == 4 ? 6 : 4, 2};
}

// What the passes share. The whole warp calls `add`, with steps of up to kStep entries.
template <typename Score, bool kPerEntry, AttentionPass kPass>
struct PassBase {
  using Key = typename Score::Key;
  using Value = typename Score::Value;
  using T = typename Value::Element;
  static constexpr int kStep = tuning_of<Score, kPerEntry>(kPass).step;
  static constexpr int kBlocks = tuning_of<Score, kPerEntry>(kPass).blocks;
  static constexpr bool kReadsOrder = kPerEntry && kPass == AttentionPass::Columns;

  const Attention& p;
  const HeadLane lane;
  const Score score;
  const Reader<Key> read_key;
  const Reader<Value> read_value;
  Key own_key{};

  // `keys` and `values` are the arrays to gather.
  __device__ PassBase(const Attention& p, const HeadLane& lane, const NodeArray& keys,
                      const NodeArray& values)
      : p(p),
        lane(lane),
        score(p, lane),
        read_key(Reader<Key>(keys, lane).pinned()),
        read_value(Reader<Value>(values, lane).pinned()) {}

  // A step's operands at the other end of its entries.
  struct Gathered {
    Key keys[kStep];
    Value values[kStep];
    float biases[kStep], keeps[kStep];
  };

  // position(u) is the place of the step's entry u in the bias.
  template <typename Position>
  __device__ __forceinline__ Gathered gather(const Step& step, Position position) const {
    Gathered found;
#pragma unroll
    for (int u = 0; u < kStep; ++u) {
      found.keys[u] = read_key(step.nodes[u], u < step.size);
      found.values[u] = read_value(step.nodes[u], u < step.size);
      found.biases[u] = 0, found.keeps[u] = 1;
    }
    if constexpr (kPerEntry) add_per_entry(found, step.size, position);
    return found;
  }

  template <typename Position>
  __device__ __forceinline__ void add_per_entry(Gathered& found, int size, Position position) const {
    int64_t entries[kStep];
#pragma unroll
    for (int u = 0; u < kStep; ++u) entries[u] = position(u);
    if (p.seed != nullptr) {
      const int64_t seed = load_cached(p.seed);
#pragma unroll
      for (int u = 0; u < kStep; ++u)
        found.keeps[u] =
            random_bits(seed, entries[u] * p.heads + lane.head) < p.drop_below ? 0 : p.keep_scale;
    }
    if (p.bias.data != nullptr) {
      T biases[kStep];
#pragma unroll
      for (int u = 0; u < kStep; ++u)
        biases[u] = u < size && lane.exists ? load_cached(p.bias.template at<T>(lane.head, entries[u])) : T{};
#pragma unroll
      for (int u = 0; u < kStep; ++u) found.biases[u] = widen(biases[u]);
    }
  }

  // The step's scores, with -inf past its end. Given `own_value`, also its weights' gradients.
  __device__ __forceinline__ void evaluate(Gathered& found, int size, float (&scores)[kStep],
                                           const Value* own_value = nullptr, float* grads = nullptr) const {
#pragma unroll
    for (int u = 0; u < kStep; ++u) {
      scores[u] = score.part(own_key, found.keys[u]);
      if (own_value) grads[u] = own_value->dot(found.values[u]);
      if constexpr (Key::kSize > 1) found.keys[u].forget_widened(), found.values[u].forget_widened();
    }
    const auto add_lanes = [&](int distance) {
#pragma unroll
      for (int u = 0; u < kStep; ++u) {
        if (Key::kSize > 1) scores[u] += __shfl_xor_sync(kAllLanes, scores[u], distance);
        if (own_value) grads[u] += __shfl_xor_sync(kAllLanes, grads[u], distance);
      }
    };
    // Most heads have few lanes, and so skip the loop.
    if (lane.lanes > 1) add_lanes(1);
    if (lane.lanes > 2) add_lanes(2);
#pragma unroll 1
    for (int distance = 4; distance < lane.lanes; distance *= 2) add_lanes(distance);
#pragma unroll
    for (int u = 0; u < kStep; ++u) {
      scores[u] = u < size ? fmaf(scores[u], score.scale(), found.biases[u]) : -INFINITY;
      if (own_value) grads[u] = __fmul_rn(grads[u], found.keeps[u]);
    }
  }
};

template <typename Score, bool kPerEntry>
struct ForwardPass : PassBase<Score, kPerEntry, AttentionPass::Forward> {
  using Base = typename ForwardPass::PassBase;
  using Base::p, Base::lane, Base::kStep;
  using Value = typename Score::Value;
  using Partial = SoftmaxSums<Value::kSize>;

  __device__ ForwardPass(const Attention& p, const HeadLane& lane) : Base(p, lane, p.k, p.v) {}

  __device__ __forceinline__ uint32_t node_of(uint32_t row) const {
    return p.row_nodes == nullptr ? row : smaller(load_cached(p.row_nodes + row), p.last_node);
  }

  __device__ __forceinline__ void open(uint32_t row) {
    this->own_key = Reader<typename Score::Key>(p.q, lane).own(node_of(row));
  }

  __device__ __forceinline__ void add(Partial& partial, const Step& step) const {
    auto found = this->gather(step, [&](int u) { return step.first + u; });
    float weights[kStep];
    this->evaluate(found, step.size, weights);
    partial.weigh(weights);
#pragma unroll
    for (int u = 0; u < kStep; ++u) {
      const float weight = weights[u] * found.keeps[u];
#pragma unroll
      for (int j = 0; j < Value::kSize; ++j)
        partial.sums[j] = fmaf(weight, found.values[u][j], partial.sums[j]);
    }
  }

  __device__ __forceinline__ void write(uint32_t row, Partial partial) const {
    partial.normalize();
    Value::store(p.out, lane, node_of(row), partial.sums);
  }
};

// The gradient of q is a covariance under the weights, of g and the score's slope, and so takes one walk. It
// needs nothing of the forward pass, whose rounded output would make mean_grad less exact.
template <typename Score, bool kPerEntry>
struct RowsPass : PassBase<Score, kPerEntry, AttentionPass::Rows> {
  using Base = typename RowsPass::PassBase;
  using Base::p, Base::lane, Base::score, Base::own_key, Base::kStep;
  using Key = typename Score::Key;
  using Value = typename Score::Value;
  // Where the sums of slope, g * slope and g begin.
  static constexpr int kSlopes = 0, kProducts = Key::kSize, kGrad = 2 * Key::kSize;
  using Partial = SoftmaxSums<kGrad + 1>;
  Value out_grad{};

  __device__ RowsPass(const Attention& p, const HeadLane& lane) : Base(p, lane, p.k, p.v) {}

  __device__ __forceinline__ void open(uint32_t row) {
    own_key = Reader<Key>(p.q, lane).own(row);
    out_grad = Reader<Value>(p.out, lane).own(row);
  }

  __device__ __forceinline__ void add(Partial& partial, const Step& step) const {
    auto found = this->gather(step, [&](int u) { return step.first + u; });
    float weights[kStep], grads[kStep], *sums = partial.sums;
    this->evaluate(found, step.size, weights, &out_grad, grads);
    partial.weigh(weights);
#pragma unroll
    for (int u = 0; u < kStep; ++u) {
      const float weighted = u < step.size ? __fmul_rn(weights[u], grads[u]) : 0;
      sums[kGrad] += weighted;
#pragma unroll
      for (int j = 0; j < Key::kSize; ++j) {
        const float slope = score.slope(own_key[j], found.keys[u][j]);
        sums[kSlopes + j] = fmaf(weights[u], slope, sums[kSlopes + j]);
        sums[kProducts + j] = fmaf(weighted, slope, sums[kProducts + j]);
      }
    }
  }

  __device__ __forceinline__ void write(uint32_t row, Partial partial) const {
    const float inverse = partial.normalize(), *means = partial.sums;
    float grads[Key::kSize];
#pragma unroll
    for (int j = 0; j < Key::kSize; ++j)
      grads[j] = score.coefficient(j) * (means[kProducts + j] - __fmul_rn(means[kGrad], means[kSlopes + j]));
    Key::store(p.q_grad, lane, row, grads);
    if (lane.leads()) *p.summaries.at(lane.head, row) = {partial.max, inverse, means[kGrad]};
  }
};

// Walks the transpose, for all the other gradients.
template <typename Score, bool kPerEntry>
struct ColumnsPass : PassBase<Score, kPerEntry, AttentionPass::Columns> {
  using Base = typename ColumnsPass::PassBase;
  using Base::p, Base::lane, Base::score, Base::own_key, Base::kStep;
  using Key = typename Score::Key;
  using Value = typename Score::Value;
  using T = typename Value::Element;
  // Where the gradients of v, k and the weight begin.
  static constexpr int kValue = 0, kKey = Value::kSize, kWeight = kKey + Key::kSize;
  using Partial = Sums<kWeight + (Score::kHasWeight ? Key::kSize : 0)>;
  const RowSummary* summaries;
  Value own_value{};

  __device__ ColumnsPass(const Attention& p, const HeadLane& lane)
      : Base(p, lane, p.q, p.out), summaries(p.summaries.at(lane.head, 0)) {}

  __device__ __forceinline__ void open(uint32_t column) {
    own_key = Reader<Key>(p.k, lane).own(column);
    own_value = Reader<Value>(p.v, lane).own(column);
  }

  __device__ __forceinline__ void add(Partial& partial, const Step& step) const {
    RowSummary rows[kStep];
#pragma unroll
    for (int u = 0; u < kStep; ++u) {
      const char* row = element_at(summaries, step.nodes[u], sizeof(RowSummary) << p.summaries.heads_log2);
      rows[u] =
          u < step.size && lane.exists ? load_cached(reinterpret_cast<const RowSummary*>(row)) : RowSummary{};
    }
    const auto position = [&](int u) { return u < step.size ? p.order[step.first + u] : 0; };
    auto found = this->gather(step, position);
    float scores[kStep], grads[kStep], *sums = partial.sums;
    this->evaluate(found, step.size, scores, &own_value, grads);
#pragma unroll
    for (int u = 0; u < kStep; ++u) {
      const float weight = fast_exp(scores[u] - rows[u].max) * rows[u].inverse_sum,
                  kept = weight * found.keeps[u];
      grads[u] = u < step.size ? weight * (grads[u] - rows[u].mean_grad) : 0;
#pragma unroll
      for (int j = 0; j < Value::kSize; ++j)
        sums[kValue + j] = fmaf(kept, found.values[u][j], sums[kValue + j]);
#pragma unroll
      for (int j = 0; j < Key::kSize; ++j) {
        const float own = own_key[j], other = found.keys[u][j];
        const float term = grads[u] * score.slope(own, other);
        sums[kKey + j] += term;
        if constexpr (Score::kHasWeight) sums[kWeight + j] = fmaf(term, own + other, sums[kWeight + j]);
      }
    }
    if (kPerEntry && p.bias_grad.data != nullptr && lane.leads()) {
#pragma unroll
      for (int u = 0; u < kStep; ++u) {
        if (u < step.size) *p.bias_grad.template at<T>(lane.head, position(u)) = narrow<T>(grads[u]);
      }
    }
  }

  __device__ __forceinline__ void write(uint32_t column, Partial partial) const {
#pragma unroll
    for (int j = 0; j < Key::kSize; ++j) partial.sums[kKey + j] *= score.coefficient(j);
    Value::store(p.v_grad, lane, column, partial.sums + kValue);
    Key::store(p.k_grad, lane, column, partial.sums + kKey);
    if constexpr (Score::kHasWeight)
      Key::template store<float>(p.weight_grad, lane, column, partial.sums + kWeight);
  }
};

}  // namespace aten_csr::kernels
