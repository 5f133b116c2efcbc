// Brings one packed tile into a warp's registers, by way of shared memory.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "aten_csr/kernels/device.cuh"
#include "aten_csr/kernels/packed.h"

namespace aten_csr::kernels {

constexpr int kTileRows = 32, kTileCols = 64, kTileSize = kTileRows * kTileCols;
constexpr int kPerPack = Pack<uint16_t>::kSize;

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// A full tile's values, and those before them in their first pack.
struct Slot {
  uint4 packs[kTileSize / kPerPack + 1];
};

// Where a tile lies.
struct PackedTile {
  const uint4* packs;  // The first that holds a value of the tile.
  int number;
  short skipped, count;  // The values before the tile's in that pack, and its own: negative if out of bounds.

  static __device__ PackedTile of(const Packed& a, int number) {
    const int64_t begin = a.offsets[number];
    const uint64_t count = static_cast<uint64_t>(a.offsets[number + 1]) - begin;
    const bool fits = count <= kTileSize && begin >= 0 && begin <= a.capacity - static_cast<int64_t>(count);
    const short skipped = begin & (kPerPack - 1);
    return {reinterpret_cast<const uint4*>(a.values + (begin - skipped)), number, skipped,
            static_cast<short>(fits ? static_cast<int>(count) : -kPerPack)};
  }

  __device__ uint2 own_bits(const Packed& a) const {
    return __ldcs(reinterpret_cast<const uint2*>(a.mask) + int64_t{number} * kWarp + lane_id());
  }

  // Starts the warp's asynchronous copy of the values, which the caller commits and waits for.
  __device__ void copy_to(Slot& slot) const {
    const int left = skipped + count - lane_id() * kPerPack;
#pragma unroll
    for (int i = 0; i <= kTileSize / kPerPack; i += kWarp) {
      if ((i == 2 * kWarp || i == 5 * kWarp) && i * kPerPack >= left) break;  // Most tiles end early.
      if (i * kPerPack < left) {
        __pipeline_memcpy_async(slot.packs + lane_id() + i, packs + lane_id() + i, kPackBytes);
      }
    }
  }
};

// In shared memory: the two slots that a warp's tiles take in turn, counted from 0. From sm_90 on a copy is
// one instruction. Before, it is `copy_to`, so the caller commits and waits for that too.
class SlotPair {
 public:
  __device__ const Slot& operator[](int turn) const { return slots_[turn & 1]; }

#if __CUDA_ARCH__ >= 900
  __device__ void initialise() {
    if (lane_id() < 2) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier(lane_id())) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
  }

  __device__ void fill(int turn, const PackedTile& tile) {
    int is_elected;
    asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p;}" : "=r"(is_elected));
    if (!is_elected) return;
    const int bytes = max(tile.skipped + tile.count + kPerPack - 1, 0) / kPerPack * kPackBytes;
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier(turn)), "r"(bytes)
                 : "memory");
    if (bytes == 0) return;
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :
                 : "r"(shared_address(slots_ + (turn & 1))), "l"(tile.packs), "r"(bytes), "r"(barrier(turn))
                 : "memory");
  }

  __device__ void wait(int turn) const {
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}"
                 :
                 : "r"(barrier(turn)), "r"(turn >> 1 & 1)
                 : "memory");
  }
#else
  __device__ void initialise() {}
  __device__ void fill(int turn, const PackedTile& tile) { tile.copy_to(slots_[turn & 1]); }
  __device__ void wait(int) const {}
#endif

 private:
  __device__ uint32_t barrier(int turn) const { return shared_address(barriers_ + (turn & 1)); }

  Slot slots_[2];
  uint64_t barriers_[2];
};

// Reads a lane's values from a slot, and puts zeros between them.
class TileReader {
 public:
  // The whole warp calls it. Clears `valid` in some lane if the mask and the offsets disagree.
  __device__ TileReader(const PackedTile& tile, uint2 bits, const Slot& slot, bool& valid) {
    const int own = __popc(bits.x) + __popc(bits.y);
    int end = own;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      asm volatile("{.reg .pred p; .reg .b32 t; shfl.sync.up.b32 t|p, %0, %1, 0, -1; @p add.s32 %0, %0, t;}"
                   : "+r"(end)
                   : "r"(distance));
    }
    valid &= lane_id() != kWarp - 1 || end == tile.count;
    next_ = shared_address(&slot) + (tile.skipped + end - own) * sizeof(uint16_t);
  }

  // The next two rows, from their half of the lane's bits: for each row, two packs that lie 32 columns apart.
  __device__ void read(uint32_t bits, uint4 (&rows)[2][2]) {
    const uint32_t counts = bits - (bits >> 1 & 0x55555555);  // Of each two bits.
    uint32_t pairs[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint32_t low = load_if(bits & 1u << 2 * i, next_);
      // One instruction picks the pair's count, doubles it and adds it. The second value ends the pair.
      next_ = __dp4a(counts >> i % 4 * 2 & 0x03030303, 2u << i / 4 * 8, next_);
      pairs[i] = __byte_perm(low, load_if(bits & 2u << 2 * i, next_ - 2), 0x5410);
    }
    memcpy(rows, pairs, sizeof(pairs));
  }

 private:
  // Lanes without a value stay out of the load, which spares bank conflicts.
  static __device__ uint32_t load_if(uint32_t condition, uint32_t address) {
    uint32_t value = 0;
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.shared.u16 %0, [%1];}"
                 : "+r"(value)
                 : "r"(address), "r"(condition));
    return value;
  }

  uint32_t next_;
};

}  // namespace aten_csr::kernels
