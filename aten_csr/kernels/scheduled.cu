// A group of threads takes one work item, and a block takes neighbouring ones. They sweep their
// columns side by side, so a row of the dense operand that one has fetched is still in L1 for the others.
#include "aten_csr/kernels/mm_reduce.cuh"
#include "aten_csr/kernels/scheduled.h"

namespace aten_csr::kernels {
namespace {

constexpr int kMaxThreads = 1024, kJoinedPacks = 8;

// Up to kChunkEntries entries, dealt out to the threads of a group. Absent ones are zeros.
template <typename T, int kGroup>
struct Chunk {
  static constexpr int kHolders = std::min(kGroup, kChunkEntries), kEach = kChunkEntries / kHolders;
  uint32_t cols[kEach];
  T values[kEach];

  // What the thread that holds entry `u` has for it in `own`.
  template <typename Own>
  __device__ __forceinline__ static Own share(const Own (&own)[kEach], int u) {
    return __shfl_sync(kAllLanes, own[u / kHolders], u % kHolders, kGroup);
  }
};

// Loads an element, and has L2 fetch the rest of its line, which the next chunks need.
template <typename T>
__device__ __forceinline__ T load_with_line(const T* from) {
  Bits<sizeof(T)> bits;
  if constexpr (sizeof(T) == 4) {
    asm volatile("ld.global.nc.L2::128B.b32 %0, [%1];" : "=r"(bits) : "l"(from));
  } else {
    asm volatile("ld.global.nc.L2::128B.b16 %0, [%1];" : "=h"(bits) : "l"(from));
  }
  return bit_cast<T>(bits);
}

template <int kGroup>
__device__ __forceinline__ WorkItem own_item(const Schedule& schedule) {
  const int index = blockIdx.x * (blockDim.x / kGroup) + threadIdx.x / kGroup;
  return index < schedule.item_count ? schedule.items[index] : WorkItem{-1, 0, 0};
}

// Calls take(chunk, its first entry, the entries from there to the end) in the whole warp, until all its
// items are done. The next chunk is on its way meanwhile.
template <typename T, int kGroup, bool kWithValues, typename Take>
__device__ __forceinline__ void for_each_chunk(const Csr& a, const Schedule& schedule, WorkItem item,
                                               Take take) {
  using Entries = Chunk<T, kGroup>;
  const uint32_t end = smaller<uint32_t>(item.end, a.nnz), cols = a.cols;
  const auto load_chunk = [&](uint32_t first) {
    // Planning has checked the columns, so the lower word of an int64 is all of it.
    const auto* words = static_cast<const uint32_t*>(a.col.data);
    Entries chunk;
#pragma unroll
    for (int e = 0; e < Entries::kEach; ++e) {
      const uint32_t entry = first + e * Entries::kHolders + threadIdx.x % Entries::kHolders;
      chunk.cols[e] = entry < end ? load_with_line(words + (entry << a.col.is_64_bit)) : 0;
      chunk.values[e] = kWithValues && entry < end ? load_with_line(a.values_of<T>(0) + entry) : T{};
    }
    return chunk;
  };
  uint32_t stride = kChunkEntries;
  if (in_range(item.target - a.rows, schedule.piece_count)) {
    const RowPiece& piece = schedule.pieces[item.target - a.rows];
    stride *= piece.end - piece.first;
  }
  bool valid = true;
  uint32_t next = smaller<uint32_t>(item.begin, end);
  for (Entries upcoming = load_chunk(next); __any_sync(kAllLanes, next < end);) {
    Entries chunk = upcoming;
    const uint32_t first = next;
    next = smaller(first + stride, end);
    upcoming = load_chunk(next);
#pragma unroll
    for (uint32_t& col : chunk.cols) {
      valid &= col < cols;
      col = col < cols ? col : 0;
    }
    take(chunk, first, static_cast<int>(end - first));
  }
  assert_indices(valid);
}

template <typename T>
struct alignas(kPackBytes) WidePack {
  float items[Pack<T>::kSize];
};

template <typename T>
__device__ __forceinline__ WidePack<T> unpack(const uint4& pack) {
  WidePack<T> wide;
#pragma unroll
  for (int j = 0; j < Pack<T>::kSize; ++j) wide.items[j] = widen_element<T>(pack, j);
  return wide;
}

// Writes the pack number `pack` of an output row.
template <typename T>
__device__ __forceinline__ void write_pack(const TypedProduct<T>& p, int row, int pack,
                                           float (&sums)[Pack<T>::kSize]) {
  const int col = pack * Pack<T>::kSize, count = p.n - col;
  Pack<T> results;
  Summing<T>::finish(p, 0, row, col, 1, count, sums, results.items);
  T* out = p.out.template at<T>(0, row) + col;
  if (p.packs_out) return store_streaming(reinterpret_cast<Pack<T>*>(out), results);
#pragma unroll
  for (int j = 0; j < Pack<T>::kSize; ++j) {
    if (j < count) out[j] = results.items[j];
  }
}

// A thread sums kPacks packs of a row, a group's width apart. All items of a slab of columns run before the
// next slab, so that its part of `b` stays in L2.
template <typename T, int kGroup, int kPacks>
__global__ void __launch_bounds__(kMaxThreads, 1)
    multiply_scheduled(const TypedProduct<T> p, const Schedule schedule, int packs, uint32_t row_packs,
                       WidePack<T>* piece_sums) {
  using Entries = Chunk<T, kGroup>;
  constexpr int kStep = kChunkEntries / kPacks;  // The entries whose loads are in flight together.
  trigger_dependent_launch();
  const WorkItem item = own_item<kGroup>(schedule);
  const auto pack_of = [](int k) -> int { return (blockIdx.y * kPacks + k) * kGroup + threadIdx.x % kGroup; };
  // A thread past the last pack reads the first, so that the loop needs no test for it.
  const uint4* b[kPacks];
#pragma unroll
  for (int k = 0; k < kPacks; ++k)
    b[k] = static_cast<const uint4*>(p.b.data) + (pack_of(k) < packs ? pack_of(k) : 0);
  WidePack<T> totals[kPacks] = {};
  const auto gather = [&](const Entries& chunk, int size, auto is_full) {
    uint32_t offsets[Entries::kEach];
    float factors[Entries::kEach];
#pragma unroll
    for (int e = 0; e < Entries::kEach; ++e)
      offsets[e] = chunk.cols[e] * row_packs, factors[e] = widen(chunk.values[e]);
#pragma unroll
    for (int first = 0; first < kChunkEntries; first += kStep) {
      if (!is_full && first > 0 && !__any_sync(kAllLanes, first < size)) break;
      uint4 rows[kStep][kPacks];
#pragma unroll
      for (int u = 0; u < kStep; ++u) {
        const uint32_t offset = Entries::share(offsets, first + u);
#pragma unroll
        for (int k = 0; k < kPacks; ++k)
          rows[u][k] = is_full || first + u < size ? __ldg(b[k] + offset) : uint4{};
      }
#pragma unroll
      for (int u = 0; u < kStep; ++u) {
        const float factor = Entries::share(factors, first + u);
#pragma unroll
        for (int k = 0; k < kPacks; ++k) {
          const WidePack<T> row = unpack<T>(rows[u][k]);
#pragma unroll
          for (int j = 0; j < Pack<T>::kSize; ++j)
            totals[k].items[j] = fmaf(factor, row.items[j], totals[k].items[j]);
        }
      }
    }
  };
  for_each_chunk<T, kGroup, true>(p.a, schedule, item, [&](const Entries& chunk, uint32_t, int size) {
    __all_sync(kAllLanes, size >= kChunkEntries) ? gather(chunk, size, std::true_type{})
                                                 : gather(chunk, size, std::false_type{});
  });
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    if (pack_of(k) >= packs || !in_range(item.target, schedule.item_count)) return;
    if (item.target < p.a.rows) {
      write_pack(p, item.target, pack_of(k), totals[k].items);
    } else {
      piece_sums[(item.target - p.a.rows) * packs + pack_of(k)] = totals[k];
    }
  }
}

// The warp of a row's first piece adds up kJoinedPacks packs of all its pieces.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    join_pieces(const TypedProduct<T> p, const Schedule schedule, int packs, const WidePack<T>* piece_sums) {
  const int64_t warp = grid_thread() / kWarp, number = warp % schedule.piece_count;
  const int pack = warp / schedule.piece_count * kJoinedPacks + lane_id() % kJoinedPacks;
  const RowPiece piece = schedule.pieces[number];
  wait_for_primary();
  if (piece.first != number || !in_range(piece.row, p.a.rows)) return;
  WidePack<T> total{};
  const int end = pack < packs ? smaller(piece.end, schedule.piece_count) : 0;
#pragma unroll 4
  for (int64_t i = number + lane_id() / kJoinedPacks; i < end; i += kWarp / kJoinedPacks) {
    const WidePack<T> more = piece_sums[i * packs + pack];
#pragma unroll
    for (int j = 0; j < Pack<T>::kSize; ++j) total.items[j] += more.items[j];
  }
#pragma unroll
  for (float& sum : total.items) {
    for (int distance = kJoinedPacks; distance < kWarp; distance *= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  if (lane_id() < kJoinedPacks && pack < packs) write_pack(p, piece.row, pack, total.items);
}

// A group of kChunkEntries threads splits the depth, and each ends up with one entry's dot product.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads, 1)
    sample_scheduled(const SampledProduct p, const Schedule schedule, int packs, uint32_t row_packs) {
  using Entries = Chunk<T, kChunkEntries>;
  const WorkItem item = own_item<kChunkEntries>(schedule);
  const bool is_piece = in_range(item.target - p.a.rows, schedule.piece_count);
  const int row = is_piece ? schedule.pieces[item.target - p.a.rows].row : item.target;
  const int member = threadIdx.x % kChunkEntries;
  const auto* x = reinterpret_cast<const uint4*>(p.x.at<T>(0, in_range(row, p.a.rows) ? row : 0));
  const auto* y = static_cast<const uint4*>(p.y.data);
  const auto sample = [&](const Entries& chunk, uint32_t first, int size) {
    const uint32_t own_offset[1] = {chunk.cols[0] * row_packs};
    uint32_t offsets[kChunkEntries];
#pragma unroll
    for (int u = 0; u < kChunkEntries; ++u) offsets[u] = Entries::share(own_offset, u);
    float dots[kChunkEntries] = {};
#pragma unroll 1
    for (int pack = member; pack < packs && size > 0; pack += kChunkEntries) {
      const WidePack<T> left = unpack<T>(__ldg(x + pack));
#pragma unroll
      for (int u = 0; u < kChunkEntries; ++u) {  // An absent entry reads column 0, and is not written.
        const WidePack<T> right = unpack<T>(__ldg(y + (offsets[u] + pack)));
#pragma unroll
        for (int j = 0; j < Pack<T>::kSize; ++j) dots[u] = fmaf(left.items[j], right.items[j], dots[u]);
      }
    }
    // Each exchange halves the sums that a thread holds.
#pragma unroll
    for (int half = kChunkEntries / 2; half > 0; half /= 2) {
#pragma unroll
      for (int u = 0; u < half; ++u) {
        const float low = dots[u], high = dots[u + half];
        dots[u] = (member & half ? high : low) + __shfl_xor_sync(kAllLanes, member & half ? low : high, half);
      }
    }
    if (member < size) static_cast<T*>(p.out)[first + member] = narrow<T>(dots[0]);
  };
  for_each_chunk<T, kChunkEntries, false>(p.a, schedule, item, sample);
}

// A large block finds more in L1, but waits longer for its last item. Long rows are worth that.
int block_threads(const Csr& a) {
  return a.nnz >= kLongRow * a.rows ? kMaxThreads : 128;
}

// Calls f(Tag<T>{}) for float32 or a half type.
template <typename F>
void dispatch_narrow_floats(Dtype dtype, F f) {
  dispatch_real_floats(dtype, [&](auto tag) {
    if constexpr (sizeof(typename decltype(tag)::Type) <= sizeof(float)) f(tag);
  });
}

template <typename T, int kGroup, int kPacks>
void launch_multiply(const TypedProduct<T>& p, const Schedule& schedule, int packs, WidePack<T>* sums,
                     const Queue& queue) {
  const int threads = block_threads(p.a);
  const dim3 grid(ceil_div(schedule.item_count, threads / kGroup), ceil_div(packs, kGroup * kPacks));
  multiply_scheduled<T, kGroup, kPacks>
      <<<grid, threads, 0, queue.stream>>>(p, schedule, packs, p.b.row_stride / Pack<T>::kSize, sums);
}

}  // namespace

void scheduled_mm(const Product& product, const Schedule& schedule, float* sums, const Queue& queue) {
  dispatch_narrow_floats(product.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const TypedProduct<T> p(product);
    const int packs = ceil_div(p.n, Pack<T>::kSize);
    auto* piece_sums = reinterpret_cast<WidePack<T>*>(sums);
    // Two packs a thread halve the work for each entry, unless many of them would lie past the last.
    const bool is_wide = round_up(packs, 16) == round_up(packs, 8) || packs > 64;
    const auto launch = packs <= 4 ? launch_multiply<T, 4, 1>
                        : is_wide  ? launch_multiply<T, 8, 2>
                                   : launch_multiply<T, 8, 1>;
    launch(p, schedule, packs, piece_sums, queue);
    if (schedule.piece_count == 0) return;
    const int64_t warps = schedule.piece_count * ceil_div(packs, kJoinedPacks);
    launch_dependent<join_pieces<T>>(ceil_div(warps * kWarp, kThreads), 0, queue, p, schedule, packs,
                                     piece_sums);
  });
}

void scheduled_sampled_mm(const SampledProduct& p, const Schedule& schedule, const Queue& queue) {
  dispatch_narrow_floats(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    const int threads = block_threads(p.a);
    sample_scheduled<T><<<ceil_div(schedule.item_count, threads / kChunkEntries), threads, 0, queue.stream>>>(
        p, schedule, p.depth / Pack<T>::kSize, p.y.row_stride / Pack<T>::kSize);
  });
}

}  // namespace aten_csr::kernels
