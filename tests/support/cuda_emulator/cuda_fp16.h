#pragma once
typedef _Float16 half;
#define __float2half_rn(x) ((half)(x))
