// Chooses and launches the kernels of a `Densify` job.
#pragma once

#include "aten_csr/kernels/check_indices.h"
#include "aten_csr/kernels/tile_writer.cuh"

namespace aten_csr::kernels {

// The whole block calls it. A long row has many thousands of flags, so they are read in packs.
__device__ __forceinline__ bool any_is_set(const uint8_t* flags, Span span) {
  const int64_t begin = smaller(round_up(span.begin, kPackBytes), span.end);
  const int64_t end = larger(span.end / kPackBytes * kPackBytes, begin);
  unsigned any = 0;
  if (span.begin + threadIdx.x < begin) any |= flags[span.begin + threadIdx.x];
  if (end + threadIdx.x < span.end) any |= flags[end + threadIdx.x];
  for (int64_t i = begin + threadIdx.x * kPackBytes; i < end; i += kThreads * kPackBytes) {
    const uint4 pack = *reinterpret_cast<const uint4*>(flags + i);
    any |= pack.x | pack.y | pack.z | pack.w;
  }
  return __syncthreads_or(any != 0);
}

// The slow path. Each block takes consecutive tiles. With `needs_repair`, it skips them unless `write_tiles`
// found one of their rows unsorted.
template <typename Job>
__global__ void __launch_bounds__(kThreads)
    accumulate_tiles(const __grid_constant__ Job job, const uint8_t* needs_repair) {
  extern __shared__ uint4 shared[];
  const Tiling& tiling = job.tiling;
  const int64_t run = ceil_div(tiling.tiles, gridDim.x);
  const int64_t begin = smaller(blockIdx.x * run, tiling.tiles), end = smaller(begin + run, tiling.tiles);
  const Span whole_rows{begin - begin % tiling.pieces, round_up(end, tiling.pieces)};
  wait_for_primary();
  if (needs_repair != nullptr && !any_is_set(needs_repair, whole_rows)) return;
  for (int64_t i = begin; i < end; ++i) accumulate_tile(job, i, shared);
}

template <typename Job>
__global__ void __launch_bounds__(kThreads)
    write_stored(const __grid_constant__ Job job, const int64_t* unsorted_counts, int tile_entries,
                 int64_t entry_tiles) {
  using T = typename Job::Element;
  extern __shared__ uint4 shared[];
  __shared__ unsigned long long disorder;
  if (threadIdx.x == 0) disorder = 0;
  __syncthreads();
  wait_for_primary();
  int64_t count = 0;
  for (int i = threadIdx.x; i < kUnsortedCounts; i += kThreads) count += unsorted_counts[i];
  for (int distance = kWarp / 2; distance > 0; distance /= 2) count += shuffle(count, lane_id() ^ distance);
  if (lane_id() == 0) atomicAdd(&disorder, static_cast<unsigned long long>(count));
  __syncthreads();
  if (disorder != 0) {
    for (int64_t i = blockIdx.x; i < job.tiling.tiles; i += gridDim.x) {
      accumulate_tile(job, i, shared);
    }
  } else if (blockIdx.x < entry_tiles) {
    const auto read = [&](const Place& at) {
      const T value = job.a.template values_of<T>(at.matrix)[at.entry * job.a.inner + at.k];
      if constexpr (Job::kAdds)
        return job.combine(*job.x.template at<T>(at.matrix, at.row, at.col, at.k), widen(value));
      return value;
    };
    for_each_value(job.a, tile_entries, read, [&](const Place& at, T value) {
      *job.out.template at<T>(at.matrix, at.row, at.col, at.k) = value;
    });
  }
}

inline Addend classify_addend(const Densify& job) {
  const int bytes = element_bytes(job.dtype);
  const auto misalignment = [](const Strided& view) {
    return reinterpret_cast<uintptr_t>(view.data) % kPackBytes;
  };
  if (is_flat(job.x, job) && misalignment(job.x) == misalignment(job.out)) return Addend::Flat;
  const bool packed = has_packed_rows(job.x, job.a.cols, bytes) && misalignment(job.out) == 0;
  return packed ? Addend::PackedRows : Addend::Scattered;
}

template <typename T, bool kAdds>
void densify(const Densify& untyped, const Tiling& tiling, void* workspace, const Queue& queue) {
  using Job = TypedDensify<T, kAdds>;
  const Job job(untyped, tiling);
  const int64_t slow_blocks = std::min<int64_t>(tiling.tiles, 4 * queue.multiprocessors);
  if (job.stored_only) {
    auto* counts = static_cast<int64_t*>(workspace);
    count_unsorted(job.a, counts, queue);
    const int tile_entries = choose_tile_entries(job.a, queue);
    const int64_t entry_tiles = count_entry_tiles(job.a, tile_entries);
    launch_dependent<write_stored<Job>>(std::max(entry_tiles, slow_blocks), tiling.scratch_bytes, queue, job,
                                        counts, tile_entries, entry_tiles);
  } else if (can_write_tiles(job)) {
    auto* needs_repair = static_cast<uint8_t*>(workspace);
    launch_dependent<write_tiles<Job>>(tiling.tiles, tiling.shared_bytes, queue, job, classify_addend(job),
                                       needs_repair);
    if (tiling.pieces > 1) {
      launch_dependent<accumulate_tiles<Job>>(slow_blocks, tiling.scratch_bytes, queue, job, needs_repair);
    }
  } else {
    accumulate_tiles<<<slow_blocks, kThreads, tiling.scratch_bytes, queue.stream>>>(job, nullptr);
  }
}

}  // namespace aten_csr::kernels
