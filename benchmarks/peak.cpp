// Runs the instruction that multiplies bytes as fast as the processor can.
#include <immintrin.h>

// Returns the multiplications and additions that it made.
extern "C" [[gnu::visibility("default")]] double spin() {
  constexpr int ROUNDS = 20'000'000, CHAINS = 12;
#ifdef __AVX512VNNI__
  __m512i sums[CHAINS] = {}, bytes = _mm512_set1_epi8(3);
#else
  __m256i sums[CHAINS] = {}, bytes = _mm256_set1_epi8(3);
#endif
  for (int round = 0; round < ROUNDS; round++) {
#pragma GCC unroll 12
    for (auto &sum : sums) {
#ifdef __AVX512VNNI__
      asm volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(bytes));
#else
      asm volatile("vpmaddubsw %1, %1, %%ymm15; vpaddw %%ymm15, %0, %0"
                   : "+x"(sum)
                   : "x"(bytes)
                   : "xmm15");
#endif
    }
  }
  return 2.0 * sizeof bytes * CHAINS * ROUNDS;
}
