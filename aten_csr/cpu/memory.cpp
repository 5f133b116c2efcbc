#include "aten_csr/cpu/memory.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <cstring>

#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace aten_csr::cpu {

#if defined(__linux__)
namespace {

// malloc recycles smaller blocks, so they rarely fault.
constexpr size_t kLargeBytes = size_t{32} << 20;

struct Bytes {
  char *begin, *end;
  size_t size() const { return end - begin; }
};

// The memory of `tensor`, if `numel` elements fill it and it is a large block of ordinary heap memory.
Bytes heap_block(const at::Tensor& tensor, int64_t numel) {
  const size_t size = numel * tensor.element_size();
  const c10::Storage& storage = tensor.storage();
  if (size < kLargeBytes || size != storage.nbytes()) return {};
  if (storage.data_ptr().get_deleter() != c10::GetDefaultCPUAllocator()->raw_deleter()) return {};
  char* begin = static_cast<char*>(storage.mutable_data());
  return {begin, begin + size};
}

uintptr_t page_size() {
  static const uintptr_t size = sysconf(_SC_PAGESIZE);
  return size;
}

Bytes whole_pages(Bytes block) {
  const uintptr_t page = page_size();
  return {block.begin + -reinterpret_cast<uintptr_t>(block.begin) % page,
          block.end - reinterpret_cast<uintptr_t>(block.end) % page};
}

// Judged by the page in the middle. Clearing a page that malloc has recycled beats faulting in a new one.
bool is_untouched(Bytes pages) {
  unsigned char resident = 1;
  char* middle = pages.begin + pages.size() / page_size() / 2 * page_size();
  return mincore(middle, 1, &resident) == 0 && (resident & 1) == 0;
}

void advise_huge_pages(const at::Tensor& tensor, int64_t numel) {
  const Bytes pages = whole_pages(heap_block(tensor, numel));
  if (pages.size() > 0) madvise(pages.begin, pages.size(), MADV_HUGEPAGE);
}

}  // namespace

bool zero_lazily(const Dense& out) {
  const Bytes block = heap_block(out.data, out.numel()), pages = whole_pages(block);
  if (pages.size() == 0 || !is_untouched(pages)) return false;
  if (madvise(pages.begin, pages.size(), MADV_DONTNEED) != 0) return false;
  std::memset(block.begin, 0, pages.begin - block.begin);
  std::memset(pages.end, 0, block.end - pages.end);
  return true;
}
#else
static void advise_huge_pages(const at::Tensor&, int64_t) {}

bool zero_lazily(const Dense&) {
  return false;
}
#endif

at::Tensor allocate(at::IntArrayRef sizes, at::ScalarType dtype) {
  at::Tensor tensor(at::detail::empty_cpu(sizes, dtype));
  advise_huge_pages(tensor, tensor.numel());
  return tensor;
}

void prefer_huge_pages(const Dense& out) {
  advise_huge_pages(out.data, out.numel());
}

}  // namespace aten_csr::cpu
