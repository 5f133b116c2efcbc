// A thread's part of the operands of attention, and the three scores.
#pragma once

#include "aten_csr/kernels/attention.h"
#include "aten_csr/kernels/device.cuh"
#include "aten_csr/kernels/numeric.cuh"

namespace aten_csr::kernels {

// first + index * stride. Left to itself, the compiler widens the index early and multiplies in 64 bits.
__device__ __forceinline__ const char* element_at(const void* first, uint32_t index, uint32_t stride) {
  const char* address;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "r"(stride), "l"(first));
  return address;
}

// A thread's place: it is `member` of the `lanes` threads that share `head`.
struct HeadLane {
  uint32_t head;
  int member, lanes;
  bool exists;  // The last slab may reach past the heads.

  __device__ char* vector(const NodeArray& x, uint32_t node, int offset = 0) const {
    return x.data + (head * x.head_bytes + offset) + uint64_t{node} * x.node_bytes;
  }
  __device__ bool leads() const { return exists && member == 0; }
};

// Reads a thread's `Part` of the vectors of an array.
template <typename Part>
struct Reader {
  const char* first;
  uint32_t node_bytes;
  int left;  // The packs from this thread's first to the vector's end.

  __device__ Reader(const NodeArray& x, const HeadLane& lane)
      : first(lane.vector(x, 0, Part::kSize > 1 ? lane.member * kPackBytes : 0)),
        node_bytes(x.node_bytes),
        left(!lane.exists      ? 0
             : Part::kSize > 1 ? x.depth / Part::kPerPack - lane.member
                               : 1) {}

  // Keeps the compiler from adding up `first` again for each load.
  __device__ Reader pinned() && {
    asm volatile("" : "+l"(first), "+r"(node_bytes));
    return *this;
  }

  // For a line's own operands, which are read once and should not push the gathered ones out of L2.
  __device__ __forceinline__ Part own(uint32_t node) const {
    return Part::template load<true>(element_at(first, node, node_bytes), left);
  }

  // Zeros unless `wanted`.
  __device__ __forceinline__ Part operator()(uint32_t node, bool wanted = true) const {
    return Part::template load<false>(element_at(first, node, node_bytes), wanted ? left : 0);
  }
};

// A thread's packs of one vector, and zeros past its end. They stay narrow, to spare registers.
template <typename T, int kPacks>
struct Slice {
  using Element = T;
  static constexpr int kPerPack = Pack<T>::kSize, kSize = kPacks * kPerPack;
  uint32_t words[4 * kPacks];

  template <bool kOnce>
  __device__ __forceinline__ static Slice load(const char* from, int left) {
    uint4 packs[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const uint4* pack = reinterpret_cast<const uint4*>(from) + i * kWarp;
      packs[i] = i * kWarp >= left ? uint4{} : kOnce ? load_streaming(pack) : load_cached(pack);
    }
    return bit_cast<Slice>(packs);
  }

  template <typename Out = T>
  __device__ __forceinline__ static void store(const NodeArray& x, const HeadLane& lane, uint32_t node,
                                               const float* values) {
#pragma unroll
    for (int i = 0; i < kSize; i += Pack<Out>::kSize) {
      const int first = (lane.member + i / kPerPack * kWarp) * kPerPack + i % kPerPack;
      Pack<Out> pack;
#pragma unroll
      for (int j = 0; j < Pack<Out>::kSize; ++j) pack.items[j] = narrow<Out>(values[i + j]);
      auto* to = reinterpret_cast<Pack<Out>*>(lane.vector(x, node, first * sizeof(Out)));
      if (lane.exists && first < x.depth) store_streaming(to, pack);
    }
  }

  __device__ __forceinline__ float operator[](int j) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[j]);
    } else if constexpr (std::is_same_v<T, __half>) {
      const auto pair = bit_cast<__half2>(words[j / 2]);
      return j % 2 ? __high2float(pair) : __low2float(pair);
    } else {
      return __uint_as_float(j % 2 ? words[j / 2] & 0xffff0000u : words[j / 2] << 16);
    }
  }

  // Makes the compiler widen the words again, where it would hold on to more results than it has registers.
  __device__ __forceinline__ void forget_widened() {
#pragma unroll
    for (uint32_t& word : words) asm volatile("" : "+r"(word));
  }

  __device__ __forceinline__ float dot(const Slice& other) const {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kSize; ++j) sum = fmaf((*this)[j], other[j], sum);
    return sum;
  }
};

// A vector of one element, which all the threads of its head hold.
template <typename T>
struct Single {
  static constexpr int kPerPack = 1, kSize = 1;
  T item;

  template <bool>
  __device__ __forceinline__ static Single load(const char* from, int left) {
    return {left > 0 ? load_cached(reinterpret_cast<const T*>(from)) : T{}};
  }
  __device__ static void store(const NodeArray& x, const HeadLane& lane, uint32_t node, const float* values) {
    if (lane.leads()) *reinterpret_cast<T*>(lane.vector(x, node)) = narrow<T>(values[0]);
  }
  __device__ float operator[](int) const { return widen(item); }
};

// A score is scale() times the sum of part(q, k) over a head's threads. Its derivative in element j of either
// operand is coefficient(j) * slope(that element, the other's). part() gives the same bits for either order
// of its operands, which the backward pass relies on when it computes a score again.
template <typename Value_>
struct DotScore {
  using Value = Value_;
  using Key = Value;
  static constexpr bool kHasWeight = false;
  float factor;

  __device__ DotScore(const Attention& p, const HeadLane&) : factor(p.factor) {}
  __device__ float part(const Key& x, const Key& y) const { return x.dot(y); }
  __device__ float scale() const { return factor; }
  __device__ float coefficient(int) const { return factor; }
  __device__ float slope(float, float other) const { return other; }
};

struct LeakyRelu {
  float negative_slope;

  __device__ float activate(float x, float y) const { return __fmul_rn(x + y, slope(x, y)); }
  __device__ float slope(float x, float y) const { return x + y > 0 ? 1 : negative_slope; }
  __device__ float scale() const { return 1; }
};

template <typename Value_>
struct GatScore : LeakyRelu {
  using Value = Value_;
  using Key = Single<typename Value::Element>;
  static constexpr bool kHasWeight = false;

  __device__ GatScore(const Attention& p, const HeadLane&) : LeakyRelu{p.factor} {}
  __device__ float part(const Key& x, const Key& y) const { return activate(x[0], y[0]); }
  __device__ float coefficient(int) const { return 1; }
};

template <typename Value_>
struct GatV2Score : LeakyRelu {
  using Value = Value_;
  using Key = Value;
  static constexpr bool kHasWeight = true;
  Key weight;

  __device__ GatV2Score(const Attention& p, const HeadLane& lane)
      : LeakyRelu{p.factor}, weight(Reader<Key>(p.weight, lane)(0)) {}
  __device__ __forceinline__ float part(const Key& x, const Key& y) const {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < Key::kSize; ++j) sum = fmaf(weight[j], activate(x[j], y[j]), sum);
    return sum;
  }
  __device__ float coefficient(int j) const { return weight[j]; }
};

}  // namespace aten_csr::kernels
