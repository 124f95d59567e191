// Float16 and bfloat16 conversions, and half2 arithmetic. As on a GPU, every NaN result is the
// canonical one.
#include <cmath>

#include "runtime.h"

namespace emulator {

float half_to_float[1 << 16];

namespace {

[[gnu::constructor]] void fill_conversion_table() {
  for (unsigned half = 0; half < 1 << 16; ++half) {
    const unsigned magnitude = half & 0x7FFF;
    const float value = magnitude >= 0x7C00 ? INFINITY
                        : magnitude < 0x400
                            ? magnitude * 0x1p-24f
                            : __builtin_bit_cast(float, (magnitude << 13) + ((127u - 15) << 23));
    half_to_float[half] = half >> 15 ? -value : value;
    if (magnitude > 0x7C00) half_to_float[half] = __builtin_bit_cast(float, CANONICAL_NAN);
  }
}

// Rounds to nearest, ties to even.
unsigned round_to_half(double value) {
  if (std::isnan(value)) return 0x7FFF;
  const unsigned sign = std::signbit(value) << 15;
  const double magnitude = std::fabs(value);
  if (magnitude >= 65520) return sign | 0x7C00;
  // The ulp of 2^28 is 2^-24, that of a subnormal float16, so the addition does the rounding.
  if (magnitude < 0x1p-14) {
    return sign | unsigned(__builtin_bit_cast(long long, magnitude + 0x1p28));
  }
  const auto bits = __builtin_bit_cast(long long, magnitude);
  const auto rounded = (bits + (1ll << 41) - 1 + (bits >> 42 & 1)) >> 42;
  return sign | (rounded - ((1023 - 15) << 10));
}

// Rounds to nearest, ties to even.
unsigned round_to_bfloat(float value, bool saturate) {
  if (std::isnan(value)) return 0x7FFF;
  const auto bits = __builtin_bit_cast(unsigned, value);
  const unsigned rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  const bool is_infinite = (rounded & 0x7FFF) == 0x7F80;
  return saturate && is_infinite ? rounded - 1 : rounded;
}

template <class Function, class... Pairs>
unsigned map_half2(Function function, Pairs... pairs) {
  return round_to_half(function(half_to_float[pairs & 0xFFFF]...)) |
         round_to_half(function(half_to_float[pairs >> 16]...)) << 16;
}

}  // namespace

unsigned pack_half2(float low, float high) {
  return round_to_half(low) | round_to_half(high) << 16;
}

unsigned pack_bfloat2(float low, float high, bool saturate) {
  return round_to_bfloat(low, saturate) | round_to_bfloat(high, saturate) << 16;
}

float convert_half(unsigned short half) { return half_to_float[half]; }

unsigned multiply_half2(unsigned a, unsigned b) {
  return map_half2([](double x, double y) { return x * y; }, a, b);
}

// The float64 difference is inexact only if the float16 result is c or infinite either way.
unsigned subtract_product_half2(unsigned c, unsigned a, unsigned b) {
  return map_half2([](double z, double x, double y) { return z - x * y; }, c, a, b);
}

unsigned compare_greater_half2(unsigned a, unsigned b) {
  return map_half2([](double x, double y) { return x > y ? 1.0 : 0.0; }, a, b);
}

}  // namespace emulator
