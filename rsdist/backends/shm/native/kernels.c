/* The reductions. Each is compiled for any CPU, and on x86-64 once more for AVX2.
 *
 * A block of values is combined in registers before any is stored. So a result may overwrite an
 * operand, and its bits, those of a NaN included, do not depend on which one that is. */
#include <string.h>

#include "core.h"

#define INLINE static inline __attribute__((always_inline))

#if defined(__x86_64__)
#include <cpuid.h>
#define AVX2 __attribute__((target("avx2,f16c")))
static bool has_avx2;

__attribute__((constructor)) static void detect_avx2(void) {
  unsigned a, b, c, d, needed = bit_OSXSAVE | bit_AVX | bit_F16C;
  if (!__get_cpuid(1, &a, &b, &c, &d) || (c & needed) != needed) return;
  __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
  bool system_saves_registers = (a & 6) == 6;
  has_avx2 = system_saves_registers && __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_AVX2);
}
#else
#define AVX2
static const bool has_avx2 = false;
#endif

kernel_function *fastest(const struct kernel *kernel) {
  return has_avx2 ? kernel->avx2 : kernel->portable;
}

/* A bfloat16 is the upper half of a float32. */
INLINE float from_bfloat16(uint16_t half) {
  uint32_t bits = (uint32_t)half << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/* Rounds to nearest, ties to even. A NaN computed from bfloat16s has no low bits to carry. */
INLINE uint16_t to_bfloat16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

#define SAME(x) (x)
#define TRUTH(x) ((x) != 0)
#define TOTAL(x, count) (x)
#define MEAN(x, count) ((x) / (count))
#define ADD(a, b) ((a) + (b))
#define MULTIPLY(a, b) (1u * (a) * (b)) /* Unsigned, so that narrow integers wrap around. */
#define LESSER(a, b) ((b) < (a) ? (b) : (a))
#define GREATER(a, b) ((b) > (a) ? (b) : (a))
#define AND(a, b) ((a) & (b))
#define OR(a, b) ((a) | (b))
#define XOR(a, b) ((a) ^ (b))

/* Floats are ordered by their bits, as signed integers: NaN wins, and -0.0 is below 0.0. */
#define FLOAT_ORDER(name, T, LARGEST, INFINITE)                                   \
  INLINE T name##_pick(T a, T b, bool greater) {                                  \
    T key_a = a < 0 ? a ^ LARGEST : a, key_b = b < 0 ? b ^ LARGEST : b;           \
    T ordered = (key_b > key_a) == greater ? b : a;                               \
    return (a & LARGEST) > INFINITE ? a : (b & LARGEST) > INFINITE ? b : ordered; \
  }                                                                               \
  INLINE T name##_min(T a, T b) { return name##_pick(a, b, false); }              \
  INLINE T name##_max(T a, T b) { return name##_pick(a, b, true); }
FLOAT_ORDER(float16, int16_t, INT16_MAX, 0x7C00)
FLOAT_ORDER(bfloat16, int16_t, INT16_MAX, 0x7F80)
FLOAT_ORDER(float32, int32_t, INT32_MAX, 0x7F800000)
FLOAT_ORDER(float64, int64_t, INT64_MAX, 0x7FF0000000000000)

#define COMPLEX(name, T)                                                       \
  typedef struct { T re, im; } name;                                           \
  INLINE name name##_product(name a, name b) {                                 \
    return (name){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};       \
  }
COMPLEX(complex64, float)
COMPLEX(complex128, double)

/* Each row: the op, the dtype, its C type, the type that it is combined in, and how a value is
 * widened, combined, finished and narrowed. */
#define PLAIN(X, op, name, T, COMBINE) X(op, name, T, T, SAME, COMBINE, TOTAL, SAME)
#define LOGICAL(X, op, COMBINE) X(op, bool, uint8_t, uint8_t, TRUTH, COMBINE, TOTAL, SAME)
#define INTEGERS(X, bits)                                                                    \
  PLAIN(X, sum, uint##bits, uint##bits##_t, ADD)                                             \
  PLAIN(X, product, uint##bits, uint##bits##_t, MULTIPLY)                                    \
  PLAIN(X, min, uint##bits, uint##bits##_t, LESSER)                                          \
  PLAIN(X, max, uint##bits, uint##bits##_t, GREATER)                                         \
  PLAIN(X, min, int##bits, int##bits##_t, LESSER) PLAIN(X, max, int##bits, int##bits##_t, GREATER)
#define FLOATS(X, name, T, Wide, Bits, WIDEN, NARROW)                                        \
  X(sum, name, T, Wide, WIDEN, ADD, TOTAL, NARROW)                                           \
  X(mean, name, T, Wide, WIDEN, ADD, MEAN, NARROW)                                           \
  X(product, name, T, Wide, WIDEN, MULTIPLY, TOTAL, NARROW)                                  \
  PLAIN(X, min, name, Bits, name##_min) PLAIN(X, max, name, Bits, name##_max)
#define REDUCTIONS(X)                                                                        \
  LOGICAL(X, band, AND) LOGICAL(X, bor, OR) LOGICAL(X, bxor, XOR)                            \
  PLAIN(X, band, uint8, uint8_t, AND)                                                        \
  PLAIN(X, bor, uint8, uint8_t, OR)                                                          \
  PLAIN(X, bxor, uint8, uint8_t, XOR)                                                        \
  INTEGERS(X, 8) INTEGERS(X, 16) INTEGERS(X, 32) INTEGERS(X, 64)                             \
  FLOATS(X, float16, _Float16, float, int16_t, SAME, SAME)                                   \
  FLOATS(X, bfloat16, uint16_t, float, int16_t, from_bfloat16, to_bfloat16)                  \
  FLOATS(X, float32, float, float, int32_t, SAME, SAME)                                      \
  FLOATS(X, float64, double, double, int64_t, SAME, SAME)                                    \
  PLAIN(X, product, complex64, complex64, complex64_product)                                 \
  PLAIN(X, product, complex128, complex128, complex128_product)

#define EACH(i, length) for (size_t i = 0; i < (length); i++)
#define DEFINE_AS(name, T, Wide, WIDEN, COMBINE, FINISH, NARROW)                                  \
  INLINE void name##_block(T *out, T *copy, const char *const *parts, int count, size_t at,       \
                           size_t length) {                                                       \
    Wide totals[128 / sizeof(Wide)];                                                              \
    EACH(i, length) totals[i] = WIDEN(((const T *)parts[0])[at + i]);                             \
    for (int rank = 1; rank < count; rank++) {                                                    \
      const T *values = (const T *)parts[rank] + at;                                              \
      EACH(i, length) totals[i] = COMBINE(totals[i], WIDEN(values[i]));                           \
    }                                                                                             \
    T results[128 / sizeof(Wide)];                                                                \
    EACH(i, length) results[i] = NARROW(FINISH(totals[i], count));                                \
    EACH(i, length) out[at + i] = results[i];                                                     \
    if (copy) EACH(i, length) copy[at + i] = results[i];                                          \
  }                                                                                               \
  INLINE void name(char *out, char *copy, const char *const *parts, int count, size_t bytes) {    \
    size_t at = 0, size = bytes / sizeof(T), block = 128 / sizeof(Wide);                          \
    for (; at + block <= size; at += block)                                                       \
      name##_block((T *)out, (T *)copy, parts, count, at, block);                                 \
    for (; at < size; at++) name##_block((T *)out, (T *)copy, parts, count, at, 1);               \
  }                                                                                               \
  static void name##_portable(char *out, char *copy, const char *const *parts, int count,         \
                              size_t bytes) {                                                     \
    name(out, copy, parts, count, bytes);                                                         \
  }                                                                                               \
  AVX2 static void name##_avx2(char *out, char *copy, const char *const *parts, int count,        \
                               size_t bytes) {                                                    \
    name(out, copy, parts, count, bytes);                                                         \
  }

/* <stdbool.h> makes `bool` a macro, which would be expanded in the names below. */
#undef bool
#define DEFINE(op, dtype, ...) DEFINE_AS(op##_##dtype, __VA_ARGS__)
#define LIST(op, dtype, T, Wide, ...) \
  {#op " " #dtype, sizeof(Wide) > sizeof(T), op##_##dtype##_portable, op##_##dtype##_avx2},

REDUCTIONS(DEFINE)
const struct kernel kernels[] = {REDUCTIONS(LIST)};
const int kernel_count = sizeof kernels / sizeof *kernels;
