#pragma once
#ifdef __aarch64__
typedef __fp16 half;
#else
typedef _Float16 half;
#endif
struct __attribute__((aligned(4))) half2 { half x, y; };
#define make_half2(a, b) (half2{(half)(a), (half)(b)})
#define __float2half_rn(x) ((half)(x))
#define __half2float(x) ((float)(x))
