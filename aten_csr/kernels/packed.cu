// In the product, a block takes a band of four panels, a warp for each, which share `x` in shared memory.
// The bands' columns of tiles form one list, of which each block gets an even share whatever the shape. It
// leaves float32 sums for each band that it touches, and a second kernel adds those in a fixed order.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "aten_csr/kernels/packed_tile.cuh"

namespace aten_csr::kernels {
namespace {

// Larger blocks wait longer at their barriers.
constexpr int kWarps = 4, kBlockThreads = kWarps * kWarp, kBandRows = kWarps * kTileRows;
constexpr int kGroupTokens = 8, kMaxGroups = 8;  // A group is the tokens of one `mma`.
constexpr int kMaxTokens = 128;                  // Beyond this, unpacking is faster.
constexpr int kRowPacks = kTileCols / kPerPack;

__global__ void __launch_bounds__(kBlockThreads) unpack_kernel(const Packed a, uint16_t* out, int64_t width) {
  __shared__ Slot slots[kWarps];
  const int tile = blockIdx.x * kWarps + warp_id();
  if (tile >= a.panels * a.steps) return;
  const PackedTile staged = PackedTile::of(a, tile);
  const uint2 bits = staged.own_bits(a);
  staged.copy_to(slots[warp_id()]);
  __pipeline_commit();
  bool valid = true;
  TileReader reader(staged, bits, slots[warp_id()], valid);
  __pipeline_wait_prior(0);
  __syncwarp();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint4 rows[2][2];
    reader.read(half ? bits.y : bits.x, rows);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t row = int64_t{tile / a.steps} * kTileRows + lane_id() / 4 * 4 + half * 2 + i / 2;
      const int64_t col = int64_t{tile % a.steps} * kTileCols + (i % 2 * 4 + lane_id() % 4) * kPerPack;
      if (row < a.rows && col < width) {
        store_streaming(reinterpret_cast<uint4*>(out + row * width + col), rows[i / 2][i % 2]);
      }
    }
  }
  assert_indices(valid);
}

// How a product is divided. Each pass takes as many tokens as a warp has sums for.
struct Split {
  int passes;
  int span, longer;  // The first `longer` blocks take one column of tiles more than `span`.
  float* sums;       // [block + band, token, row of the band]

  __device__ int begin(int block) const { return block * span + min(block, longer); }
  __device__ int block_of(int column) const { return max(column / (span + 1), (column - longer) / span); }
};

// Adds 16 rows x 16 columns times 8 tokens. A lane has the same four columns of two rows and of a token.
template <typename T>
__device__ __forceinline__ void mma(float (&sums)[4], uint2 row, uint2 next_row, uint2 x) {
#define ATEN_CSR_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(row.x), "r"(next_row.x), "r"(row.y), "r"(next_row.y), "r"(x.x), "r"(x.y))
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, __half>) {
    ATEN_CSR_MMA("f16");
  } else {
    ATEN_CSR_MMA("bf16");
  }
#endif
#undef ATEN_CSR_MMA
}

template <int kGroups>
struct ProductMemory {
  // A tile's columns of each token, for two turns. Odd tokens swap their halves, against bank conflicts.
  uint4 x[2][kGroups * kGroupTokens][kRowPacks];
  SlotPair slots[kWarps];

  __device__ uint4& pack(int turn, int token, int index) {
    return x[turn & 1][token][index ^ (token & 1) * 4];
  }
};

template <typename T, int kGroups>
__global__ void __launch_bounds__(kBlockThreads, kGroups <= 2 ? 6 : 4)
    product_kernel(const PackedProduct product, const Split split) {
  extern __shared__ uint4 dynamic_memory[];
  auto& shared = *reinterpret_cast<ProductMemory<kGroups>*>(dynamic_memory);
  // One group's tokens come through L1 instead, which spares the barrier.
  constexpr bool kSharesX = kGroups > 1;
  const Packed& a = product.a;
  const int block = blockIdx.x / split.passes, tokens = product.tokens;
  const int first_token = blockIdx.x % split.passes * kGroups * kGroupTokens;
  const int begin = split.begin(block), turns = split.begin(block + 1) - begin;
  int band = begin / a.steps, step = begin % a.steps;
  // The shuffle lets the compiler keep the address in a uniform register.
  SlotPair& slots = shared.slots[__shfl_sync(kAllLanes, warp_id(), 0)];
  slots.initialise();
  // Each lane looks up the tile of one turn, from `turn` on. A warp without a panel repeats the last.
  const auto look_up = [&](int turn) {
    const unsigned column = begin + min(turn + lane_id(), turns - 1), steps = a.steps;
    return PackedTile::of(a, min(column / steps * kWarps + warp_id(), a.panels - 1) * steps + column % steps);
  };
  wait_for_primary();

  const int copied_token = threadIdx.x / kRowPacks, copied_pack = threadIdx.x % kRowPacks;
  const uint16_t* x = product.x + (first_token + copied_token) * product.x_stride + copied_pack * kPerPack;
  const auto fetch_x = [&](int turn, int at_step) {
#pragma unroll
    for (int i = 0; i < kGroups * kGroupTokens; i += kBlockThreads / kRowPacks) {
      if (kSharesX && turn < turns && copied_token + i < min(kGroups * kGroupTokens, tokens - first_token)) {
        __pipeline_memcpy_async(&shared.pack(turn, copied_token + i, copied_pack),
                                x + i * product.x_stride + int64_t{at_step} * kTileCols, kPackBytes);
      }
    }
    __pipeline_commit();
  };

  // Tiles are loaded one turn ahead.
  PackedTile listed, next;
  uint2 next_bits;
  const auto fetch_tile = [&](int turn) {
    if (turn < turns) {
      if (turn % kWarp == 0) listed = look_up(turn);
      next = shuffle(listed, turn);
      next_bits = next.own_bits(a);
      slots.fill(turn, next);
    }
    __pipeline_commit();
  };
  fetch_x(0, step);
  fetch_tile(0);
  slots.wait(0);  // Or the warps' second tiles would hold up other warps' first.

  const uint4* own_x =
      reinterpret_cast<const uint4*>(product.x + min(lane_id() / 4, tokens - 1) * product.x_stride) +
      lane_id() % 4;
  float sums[kGroups][2][4] = {};
  bool valid = true;
#pragma unroll(kGroups == 1 ? 2 : 1)
  for (int turn = 0; turn < turns; ++turn) {
    const PackedTile tile = next;
    const uint2 bits = next_bits;
    __syncwarp();
    fetch_tile(turn + 1);
    uint4 direct[2];
    if constexpr (!kSharesX) {
      direct[0] = __ldca(own_x + step * kRowPacks);
      direct[1] = __ldca(own_x + step * kRowPacks + 4);
    }
    TileReader reader(tile, bits, slots[turn], valid);
    __pipeline_wait_prior(1);
    kSharesX ? __syncthreads() : __syncwarp();
    step = step + 1 == a.steps ? 0 : step + 1;
    fetch_x(turn + 1, step);
    slots.wait(turn);

    uint4 weights[2][2][2];
    reader.read(bits.x, weights[0]);
    reader.read(bits.y, weights[1]);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        // Tokens past the last are garbage, and so are their sums.
        const uint4 b =
            !kSharesX ? direct[side]
                      : shared.pack(turn, group * kGroupTokens + lane_id() / 4, side * 4 + lane_id() % 4);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint4 &upper = weights[half][0][side], &lower = weights[half][1][side];
          mma<T>(sums[group][half], {upper.x, upper.y}, {lower.x, lower.y}, {b.x, b.y});
          mma<T>(sums[group][half], {upper.z, upper.w}, {lower.z, lower.w}, {b.z, b.w});
        }
      }
    }
    if (step > 0 && turn + 1 < turns) continue;

    // A lane has four rows of two tokens in each group.
    const int own_token = first_token + lane_id() % 4 * 2;
    float* to = split.sums + (int64_t{block + band} * tokens + own_token) * kBandRows + threadIdx.x / 4 * 4;
#pragma unroll
    for (int j = 0; j < 2 * kGroups; ++j) {
      const int token = j / 2 * kGroupTokens + j % 2;
      float *upper = sums[j / 2][0] + j % 2, *lower = sums[j / 2][1] + j % 2;
      if (own_token + token < tokens) {
        *reinterpret_cast<float4*>(to + token * kBandRows) = {upper[0], upper[2], lower[0], lower[2]};
      }
      upper[0] = upper[2] = lower[0] = lower[2] = 0;
    }
    ++band;
  }
  assert_indices(valid);
}

// A block for each band and token. Eight lanes cover a panel's rows, and four such parts share the blocks.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    finish_kernel(const PackedProduct product, const Split split) {
  constexpr int kParts = 4, kLoads = 8;
  const Packed& a = product.a;
  const int tokens = product.tokens, band = blockIdx.x / tokens, token = blockIdx.x % tokens;
  const int first = split.block_of(band * a.steps), last = split.block_of((band + 1) * a.steps - 1);
  const int part = lane_id() / 8, quad = warp_id() * 8 + lane_id() % 8;
  const int64_t stride = tokens * (kBandRows / 4), row = int64_t{band} * kBandRows + quad * 4 + part;
  const float4* from = reinterpret_cast<const float4*>(split.sums) + band * stride + token * (kBandRows / 4);
  trigger_dependent_launch();
  wait_for_primary();
  if (band * kWarps + warp_id() >= a.panels) return;

  const float bias = product.bias && row < a.rows ? float(static_cast<const T*>(product.bias)[row]) : 0.f;
  float sums[4] = {};
  for (int block = first + part; block <= last; block += kParts * kLoads) {
    float4 loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int other = block + i * kParts;
      loaded[i] = other <= last ? __ldcg(from + other * stride + quad) : float4{};
    }
#pragma unroll
    for (const float4& each : loaded)
      sums[0] += each.x, sums[1] += each.y, sums[2] += each.z, sums[3] += each.w;
  }
  float own = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sums[i] += __shfl_xor_sync(kAllLanes, sums[i], 8);
    sums[i] += __shfl_xor_sync(kAllLanes, sums[i], 16);
    if (i == part) own = sums[i];
  }
  if (row < a.rows) static_cast<T*>(product.out)[token * a.rows + row] = T(own + bias);
}

// What a kernel can do on the current device, which depends on the architecture that it was compiled for.
struct alignas(4) Ability {
  short resident;  // The blocks that a multiprocessor holds: 0 without `mma`.
  bool can_wait, is_known;
};

template <auto kKernel, size_t kSharedBytes>
Ability ability_of(const Queue& queue) {
  constexpr int kCachedDevices = 64, kFirstVersionWithMma = 80, kFirstVersionThatWaits = 90;
  static std::atomic<Ability> cached[kCachedDevices];
  Ability ability = queue.device < kCachedDevices ? cached[queue.device].load() : Ability{};
  if (cudaFuncAttributes compiled;
      !ability.is_known && cudaFuncGetAttributes(&compiled, kKernel) == cudaSuccess) {
    int blocks = 0;
    if (compiled.ptxVersion >= kFirstVersionWithMma) {
      cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kKernel, kBlockThreads, kSharedBytes);
    }
    ability = {static_cast<short>(blocks), compiled.ptxVersion >= kFirstVersionThatWaits, true};
    if (queue.device < kCachedDevices) cached[queue.device] = ability;
  }
  return ability;
}

// Returns the bytes of workspace, and launches if it gets them.
template <typename T, int kGroups = 1>
size_t run(const PackedProduct& product, void* workspace, const Queue& queue) {
  if constexpr (kGroups < kMaxGroups) {
    if (product.tokens > kGroups * kGroupTokens) return run<T, 2 * kGroups>(product, workspace, queue);
  }
  constexpr size_t kSharedBytes = sizeof(ProductMemory<kGroups>);
  const Ability ability = ability_of<product_kernel<T, kGroups>, kSharedBytes>(queue);
  const int resident = ability.resident * queue.multiprocessors;
  if (resident == 0) return 0;
  const int passes = ceil_div(product.tokens, kGroups * kGroupTokens);
  const int bands = ceil_div(product.a.panels, kWarps), total = bands * product.a.steps;
  // Where the longest span is two tiles anyway, more blocks would only leave more sums to add.
  const int most = std::max(resident / passes, 1), longest = ceil_div(total, most);
  const int blocks = longest <= 2 ? ceil_div(total, longest) : most;
  const Split split{passes, total / blocks, total % blocks, static_cast<float*>(workspace)};
  if (workspace) {
    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config{
        grid_size(blocks * passes), kBlockThreads, kSharedBytes, queue.stream, &overlap, ability.can_wait};
    cudaLaunchKernelEx(&config, product_kernel<T, kGroups>, product, split);
    config.gridDim = grid_size(bands * product.tokens), config.dynamicSmemBytes = 0;
    cudaLaunchKernelEx(&config, finish_kernel<T>, product, split);
  }
  return (blocks + bands - 1) * product.tokens * kBandRows * sizeof(float);
}

size_t run_in_dtype(const PackedProduct& product, void* workspace, const Queue& queue) {
  return (product.dtype == Dtype::Half ? run<__half> : run<__nv_bfloat16>)(product, workspace, queue);
}

}  // namespace

void unpack(const Packed& a, void* out, int64_t width, const Queue& queue) {
  const unsigned blocks = ceil_div(a.panels * a.steps, kWarps);
  unpack_kernel<<<blocks, kBlockThreads, 0, queue.stream>>>(a, static_cast<uint16_t*>(out), width);
}

size_t workspace_bytes(const PackedProduct& product, const Queue& queue) {
  const bool is_empty = product.tokens == 0 || product.a.panels == 0 || product.a.steps == 0;
  return is_empty || product.tokens > kMaxTokens ? 0 : run_in_dtype(product, nullptr, queue);
}

void multiply(const PackedProduct& product, void* workspace, const Queue& queue) {
  run_in_dtype(product, workspace, queue);
}

}  // namespace aten_csr::kernels
