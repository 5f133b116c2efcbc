// Compiled once, and put before each source of cpu/ and cuda/. Sources still include what they use.
// Every source pays for the templates that these headers instantiate, so add only what most of them need.
#include <ATen/Dispatch.h>
#include <ATen/core/Tensor.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif
