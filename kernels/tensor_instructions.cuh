// PTX wrappers for the tensor-core kernels, one function per instruction. The test emulator
// reimplements each name. A half2 is two float16 values, with the lower index in the low bits.
#pragma once
#include "intrinsics.cuh"
#ifdef __CUDACC__

DEVICE unsigned redux_max(unsigned value) { return __reduce_max_sync(~0u, value); }

DEVICE float tanh_approx(float y) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(y));
  return y;
}

DEVICE float exp2_approx(float y) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(y));
  return y;
}

DEVICE unsigned pack_half2(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Rounds to nearest even. SATURATE clamps overflow and infinities to the largest finite bfloat16.
// NaN stays NaN.
template <bool SATURATE = false>
DEVICE unsigned pack_bfloat2(float low, float high) {
  unsigned pair;
  if constexpr (SATURATE) {
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

DEVICE void unpack_half2(unsigned pair, float& low, float& high) {
  asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(low), "=f"(high)
      : "r"(pair));
}

DEVICE unsigned multiply_half2(unsigned a, unsigned b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// c - a b, rounded once.
DEVICE unsigned subtract_product_half2(unsigned c, unsigned a, unsigned b) {
  asm("neg.f16x2 %0, %0;" : "+r"(a));
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// 1.0 where a > b, and otherwise 0.0.
DEVICE unsigned compare_greater_half2(unsigned a, unsigned b) {
  asm("set.gt.f16x2.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Returns `value` through an optimization barrier. If the compiler knows its zero bits, it turns
// value + constant into an OR, which cannot fold into an address offset, so each such address
// occupies a register.
DEVICE unsigned make_opaque(unsigned value) {
  asm("" : "+r"(value));
  return value;
}

// Prevents the compiler from reordering accesses to `value` across adjacent volatile instructions.
DEVICE void fence_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void fence_register(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }

DEVICE unsigned get_shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Loads four 8 x 8 float16 matrices. Lane 8 j + r supplies the address of row r of matrix j.
template <bool TRANSPOSED>
DEVICE void ldmatrix_x4(unsigned* destination, unsigned row_address) {
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(destination[0]), "=r"(destination[1]), "=r"(destination[2]),
                   "=r"(destination[3])
                 : "r"(row_address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(destination[0]), "=r"(destination[1]), "=r"(destination[2]),
                   "=r"(destination[3])
                 : "r"(row_address)
                 : "memory");
  }
}

// c (16 x 8) += a (16 x 16) b (16 x 8), by a whole warp. a and b are bfloat16 if BFLOAT, and
// otherwise float16.
template <bool BFLOAT = false>
DEVICE void mma_m16n8k16(float* c, const unsigned* a, const unsigned* b) {
#define MMA_INSTRUCTION(types)                                                   \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types                    \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (BFLOAT) {
    MMA_INSTRUCTION("bf16.bf16");
  } else {
    MMA_INSTRUCTION("f16.f16");
  }
#undef MMA_INSTRUCTION
}

#if WGMMA

// The inverse of ldmatrix_x4<false>.
DEVICE void stmatrix_x4(unsigned row_address, const unsigned* source) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row_address), "r"(source[0]), "r"(source[1]), "r"(source[2]), "r"(source[3])
               : "memory");
}

DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

DEVICE unsigned long long pack_uint64(unsigned low, unsigned high) {
  unsigned long long joined;
  asm("mov.b64 %0, {%1, %2};" : "=l"(joined) : "r"(low), "r"(high));
  return joined;
}

// An asm statement must list each operand explicitly, and wgmma has N / 2 accumulators.
#define WGMMA_OUTPUTS(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define WGMMA_OUTPUTS_8 WGMMA_OUTPUTS(0)
#define WGMMA_OUTPUTS_16 WGMMA_OUTPUTS_8, WGMMA_OUTPUTS(4)
#define WGMMA_OUTPUTS_24 WGMMA_OUTPUTS_16, WGMMA_OUTPUTS(8)
#define WGMMA_OUTPUTS_32 WGMMA_OUTPUTS_24, WGMMA_OUTPUTS(12)
#define WGMMA_OUTPUTS_40 WGMMA_OUTPUTS_32, WGMMA_OUTPUTS(16)
#define WGMMA_OUTPUTS_48 WGMMA_OUTPUTS_40, WGMMA_OUTPUTS(20)
#define WGMMA_OUTPUTS_56 WGMMA_OUTPUTS_48, WGMMA_OUTPUTS(24)
#define WGMMA_OUTPUTS_64 WGMMA_OUTPUTS_56, WGMMA_OUTPUTS(28)
#define WGMMA_OUTPUTS_72 WGMMA_OUTPUTS_64, WGMMA_OUTPUTS(32)
#define WGMMA_OUTPUTS_128                                                                       \
  WGMMA_OUTPUTS_72, WGMMA_OUTPUTS(36), WGMMA_OUTPUTS(40), WGMMA_OUTPUTS(44), WGMMA_OUTPUTS(48), \
      WGMMA_OUTPUTS(52), WGMMA_OUTPUTS(56), WGMMA_OUTPUTS(60)
#define WGMMA_TEXT_8 "%0, %1, %2, %3"
#define WGMMA_TEXT_16 WGMMA_TEXT_8 ", %4, %5, %6, %7"
#define WGMMA_TEXT_24 WGMMA_TEXT_16 ", %8, %9, %10, %11"
#define WGMMA_TEXT_32 WGMMA_TEXT_24 ", %12, %13, %14, %15"
#define WGMMA_TEXT_40 WGMMA_TEXT_32 ", %16, %17, %18, %19"
#define WGMMA_TEXT_48 WGMMA_TEXT_40 ", %20, %21, %22, %23"
#define WGMMA_TEXT_56 WGMMA_TEXT_48 ", %24, %25, %26, %27"
#define WGMMA_TEXT_64 WGMMA_TEXT_56 ", %28, %29, %30, %31"
#define WGMMA_TEXT_72 WGMMA_TEXT_64 ", %32, %33, %34, %35"
#define WGMMA_TEXT_128                                                     \
  WGMMA_TEXT_72                                                            \
  ", %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49" \
  ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_OPCODE(n, types) \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." types " {" WGMMA_TEXT_##n
// Each N, and the indices of the seven operands that follow its accumulators.
#define WGMMA_FOR_EACH_N(X)         \
  X(8, 4, 5, 6, 7, 8, 9, 10)        \
  X(16, 8, 9, 10, 11, 12, 13, 14)   \
  X(24, 12, 13, 14, 15, 16, 17, 18) \
  X(32, 16, 17, 18, 19, 20, 21, 22) \
  X(40, 20, 21, 22, 23, 24, 25, 26) \
  X(48, 24, 25, 26, 27, 28, 29, 30) \
  X(56, 28, 29, 30, 31, 32, 33, 34) \
  X(64, 32, 33, 34, 35, 36, 37, 38) \
  X(72, 36, 37, 38, 39, 40, 41, 42) \
  X(128, 64, 65, 66, 67, 68, 69, 70)

// d (64 x N) = a (64 x 16) b (16 x N), plus d if ACCUMULATE, by a warpgroup and asynchronously.
// Each warp has 16 rows of a and d, in the layouts of mma_m16n8k16. b is a matrix descriptor.
// a and b are bfloat16 if BFLOAT, and otherwise float16.
template <int N, bool TRANSPOSE_B, bool ACCUMULATE, bool BFLOAT = false>
DEVICE void wgmma_m64k16(float* d, const unsigned* a, unsigned long long b) {
  static_assert((N % 8 == 0 && N <= 72) || N == 128);
#define WGMMA_INSTRUCTION(types, n, A0, A1, A2, A3, B, SCALE_D, TRANSPOSE)                 \
  asm volatile(WGMMA_OPCODE(n, types) "}, {%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B  \
                                      ", %" #SCALE_D ", 1, 1, %" #TRANSPOSE ";"            \
               : WGMMA_OUTPUTS_##n                                                         \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ACCUMULATE)), \
                 "n"(int(TRANSPOSE_B)))
#define WGMMA_CASE(n, ...)                                                        \
  if constexpr (N == n && BFLOAT) WGMMA_INSTRUCTION("bf16.bf16", n, __VA_ARGS__); \
  if constexpr (N == n && !BFLOAT) WGMMA_INSTRUCTION("f16.f16", n, __VA_ARGS__);
  WGMMA_FOR_EACH_N(WGMMA_CASE)
#undef WGMMA_CASE
#undef WGMMA_INSTRUCTION
}

// As wgmma_m64k16 in float16, with a descriptor for `a` too. Both operands are transposed: they
// have one row per k.
template <int N, bool ACCUMULATE>
DEVICE void wgmma_m64k16_transposed(float* d, unsigned long long a, unsigned long long b) {
  static_assert((N % 8 == 0 && N <= 72) || N == 128);
#define WGMMA_CASE(n, A, B, SCALE_D, ...)                                                     \
  if constexpr (N == n) {                                                                     \
    asm volatile(WGMMA_OPCODE(n, "f16.f16") "}, %" #A ", %" #B ", %" #SCALE_D ", 1, 1, 1, 1;" \
                 : WGMMA_OUTPUTS_##n                                                          \
                 : "l"(a), "l"(b), "n"(int(ACCUMULATE)));                                     \
  }
  WGMMA_FOR_EACH_N(WGMMA_CASE)
#undef WGMMA_CASE
}

#endif
#endif
