// Declarations that g++ needs before the kernel source: CUDA's built-ins, and the wrappers of
// kernels/intrinsics.cuh and kernels/tensor_instructions.cuh. No standard header is included, since
// NVRTC has none and they are slow to compile.

namespace emulator {

struct Dim3 {
  unsigned x, y, z;
};

Dim3 get_thread_index();
Dim3 get_block_index();
Dim3 get_block_dim();
Dim3 get_grid_dim();
char* get_shared_memory();
void sync_threads();
void check_alignment(const void* address, unsigned long alignment);
void check_prefetch(const void* address);
void cp_async(void* shared_target, const void* global_source, bool is_valid);
void cp_async_commit_group();
void cp_async_wait_group(int pending_group_count);
void atomic_max(unsigned* global_address, unsigned value);
unsigned long long shuffle_xor(unsigned long long bits, int lane_mask);
unsigned redux_max(unsigned value);
unsigned pack_half2(float low, float high);
unsigned pack_bfloat2(float low, float high, bool saturate);
float convert_half(unsigned short half);
unsigned multiply_half2(unsigned a, unsigned b);
unsigned subtract_product_half2(unsigned c, unsigned a, unsigned b);
unsigned compare_greater_half2(unsigned a, unsigned b);
unsigned get_shared_address(const void* pointer);
void ldmatrix_x4(unsigned* destination, unsigned row_address, bool transposed);
void stmatrix_x4(unsigned row_address, const unsigned* source);
void mma_m16n8k16(float* c, const unsigned* a, const unsigned* b, bool is_bfloat);
void mma_m8n8k4(double* c, double a, double b);
void fence_proxy_async();
void wgmma_fence();
void wgmma_commit();
void wgmma_wait();
void issue_wgmma(float* d, const unsigned* a, unsigned long long b, int column_count,
                 bool transpose_b, bool accumulate, bool is_bfloat);
void issue_transposed_wgmma(float* d, unsigned long long a, unsigned long long b, int column_count,
                            bool accumulate);

template <int... N>
struct IndexSequence {};

// Each argument is passed as 8 bytes regardless of its declared type, as CuPy does.
template <class... Parameters, int... N>
void invoke_kernel(void (*kernel)(Parameters...), const long long* arguments, IndexSequence<N...>) {
  kernel((Parameters)arguments[N]...);
}

template <class... Parameters>
void invoke_kernel(void (*kernel)(Parameters...), const long long* arguments) {
  invoke_kernel(kernel, arguments, IndexSequence<__integer_pack(int(sizeof...(Parameters)))...>{});
}

}  // namespace emulator

#ifndef EMULATOR_RUNTIME

#define EMULATE(name)                                      \
  extern "C" void run_##name(const long long* arguments) { \
    emulator::invoke_kernel(name, arguments);              \
  }

#define DEVICE inline
#define KERNEL static void
#define __launch_bounds__(...)
#define __syncthreads emulator::sync_threads
#define threadIdx emulator::get_thread_index()
#define blockIdx emulator::get_block_index()
#define blockDim emulator::get_block_dim()
#define gridDim emulator::get_grid_dim()

#define DEFINE_UNARY(name)                                      \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define DEFINE_BINARY(name)                                                 \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }

DEFINE_UNARY(exp)
DEFINE_UNARY(log)
DEFINE_UNARY(tanh)
DEFINE_UNARY(fabs)
DEFINE_UNARY(sqrt)
DEFINE_BINARY(fmax)
DEFINE_BINARY(fmin)
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

// With only an int overload, a wider or floating-point argument would be narrowed silently.
#define DEFINE_MIN_MAX(Type)                                \
  inline Type min(Type x, Type y) { return x < y ? x : y; } \
  inline Type max(Type x, Type y) { return x > y ? x : y; }

DEFINE_MIN_MAX(int)
DEFINE_MIN_MAX(unsigned)
DEFINE_MIN_MAX(long long)

inline emulator::Dim3 read_block_index() { return emulator::get_block_index(); }
inline char* get_shared_memory() { return emulator::get_shared_memory(); }
inline void prefetch_l2(const void* address) { emulator::check_prefetch(address); }

template <unsigned LIMIT>
inline unsigned read_bounded_thread_index() {
  return emulator::get_thread_index().x;
}

template <class T>
inline T& get_vector_ref(const void* address) {
  emulator::check_alignment(address, alignof(T));
  return *static_cast<T*>(const_cast<void*>(address));
}

template <class T>
inline T shuffle_xor(T value, int lane_mask) {
  if constexpr (sizeof(T) == 4) {
    const unsigned bits = emulator::shuffle_xor(__builtin_bit_cast(unsigned, value), lane_mask);
    return __builtin_bit_cast(T, bits);
  } else {
    const auto bits = __builtin_bit_cast(unsigned long long, value);
    return __builtin_bit_cast(T, emulator::shuffle_xor(bits, lane_mask));
  }
}

// As on a GPU, subnormal results are flushed to 0, and compute_exp rounds the product first.
inline float exp2_approx(float y) {
  const float z = __builtin_exp2f(y);
  return z < 0x1p-126f ? 0 : z;
}
inline float compute_exp(float y) { return exp2_approx(y * 1.44269504f); }
inline float compute_reciprocal(float y) { return fabs(y) > 0x1p126f ? 0 : 1 / y; }

// tanh with a relative error of up to 2^-16, from a hash of |y|. It is odd and saturates at 1.
inline float tanh_approx(float y) {
  const float exact = tanh(y);
  if (!(fabs(exact) < 1)) return exact;
  const float error = int(__float_as_uint(fabs(y)) * 0x9E3779B1u) * 0x1p-47f;
  return fmax(-1.0f, fmin(exact * (1 + error), 1.0f));
}

using emulator::atomic_max;
using emulator::compare_greater_half2;
using emulator::cp_async;
using emulator::cp_async_commit_group;
using emulator::fence_proxy_async;
using emulator::get_shared_address;
using emulator::mma_m8n8k4;
using emulator::multiply_half2;
using emulator::pack_half2;
using emulator::redux_max;
using emulator::stmatrix_x4;
using emulator::subtract_product_half2;
using emulator::wgmma_commit;
using emulator::wgmma_fence;
using emulator::wgmma_wait;

template <int PENDING>
inline void cp_async_wait_group() {
  static_assert(PENDING >= 0);
  emulator::cp_async_wait_group(PENDING);
}

template <bool SATURATE = false>
inline unsigned pack_bfloat2(float low, float high) {
  return emulator::pack_bfloat2(low, high, SATURATE);
}

inline void unpack_half2(unsigned pair, float& low, float& high) {
  low = emulator::convert_half(pair);
  high = emulator::convert_half(pair >> 16);
}

template <bool TRANSPOSED>
inline void ldmatrix_x4(unsigned* destination, unsigned row_address) {
  emulator::ldmatrix_x4(destination, row_address, TRANSPOSED);
}

template <bool BFLOAT = false>
inline void mma_m16n8k16(float* c, const unsigned* a, const unsigned* b) {
  emulator::mma_m16n8k16(c, a, b, BFLOAT);
}

inline unsigned make_opaque(unsigned value) { return value; }
inline unsigned long long pack_uint64(unsigned low, unsigned high) {
  return low | 1ull * high << 32;
}
inline void fence_register(float&) {}
inline void fence_register(unsigned&) {}

template <int N, bool TRANSPOSE_B, bool ACCUMULATE, bool BFLOAT = false>
inline void wgmma_m64k16(float* d, const unsigned* a, unsigned long long b) {
  static_assert((N % 8 == 0 && 8 <= N && N <= 72) || N == 128, "N is not in WGMMA_FOR_EACH_N");
  emulator::issue_wgmma(d, a, b, N, TRANSPOSE_B, ACCUMULATE, BFLOAT);
}

template <int N, bool ACCUMULATE>
inline void wgmma_m64k16_transposed(float* d, unsigned long long a, unsigned long long b) {
  static_assert((N % 8 == 0 && 8 <= N && N <= 72) || N == 128, "N is not in WGMMA_FOR_EACH_N");
  emulator::issue_transposed_wgmma(d, a, b, N, ACCUMULATE);
}

#endif
