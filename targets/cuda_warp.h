/* The instructions that the 32 lanes of a warp run together, and asynchronous copies into shared memory.
 *
 * Shuffles, writes, `voxc_exp2` and the plain conversions build for any GPU. The others need compute capability 8.0.
 * Two 16-bit numbers share a register, the first in its low half. Below, g is lane / 4 and t is lane % 4.
 */
#ifndef VOXC_CUDA_WARP_H
#define VOXC_CUDA_WARP_H

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

#define VOXC_DEVICE static __device__ __forceinline__

/* D (16x8) += A (16x16) B (16x8), on a tensor core, whose sum truncates.
 *   a[i] holds A[g + 8 * (i % 2)][2 * t + 8 * (i / 2)] and the next column,
 *   b[i] holds B[2 * t + 8 * i][g] and the next row,
 *   d[i] is D[g + 8 * (i / 2)][2 * t + i % 2].
 */
#define VOXC_MMA(type)                                                           \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "  \
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"         \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

VOXC_DEVICE void voxc_mma_f16(float *d, const uint32_t *a, const uint32_t *b) { VOXC_MMA("f16"); }
VOXC_DEVICE void voxc_mma_bf16(float *d, const uint32_t *a, const uint32_t *b) { VOXC_MMA("bf16"); }

VOXC_DEVICE uint32_t voxc_shared_address(const void *pointer) { return (uint32_t)__cvta_generic_to_shared(pointer); }

/* Four or two 8x8 matrices from shared memory. Lane 8 * i + n points at the 16 aligned bytes of row n of matrix i.
 * r[i] gets [g][2 * t] of matrix i and the next column or, transposed, [2 * t][g] and the next row.
 */
#define VOXC_LDMATRIX_X4(order)                                                           \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                         \
                 : "r"(voxc_shared_address(row)))
#define VOXC_LDMATRIX_X2(order)                                                     \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" order ".shared.b16 {%0,%1}, [%2];" \
                 : "=r"(r[0]), "=r"(r[1])                                           \
                 : "r"(voxc_shared_address(row)))

VOXC_DEVICE void voxc_ldmatrix_x4(uint32_t *r, const void *row) { VOXC_LDMATRIX_X4(""); }
VOXC_DEVICE void voxc_ldmatrix_x4_trans(uint32_t *r, const void *row) { VOXC_LDMATRIX_X4(".trans"); }
VOXC_DEVICE void voxc_ldmatrix_x2(uint32_t *r, const void *row) { VOXC_LDMATRIX_X2(""); }
VOXC_DEVICE void voxc_ldmatrix_x2_trans(uint32_t *r, const void *row) { VOXC_LDMATRIX_X2(".trans"); }

/* Aligned words to global memory, in one access. Behind a branch, nvcc would cut a plain store into single words. */
VOXC_DEVICE void voxc_write_4(void *to, const uint32_t *w) { *(uint32_t *)to = w[0]; }
VOXC_DEVICE void voxc_write_8(void *to, const uint32_t *w) {
    asm volatile("st.global.v2.b32 [%0], {%1,%2};" ::"l"(to), "r"(w[0]), "r"(w[1]) : "memory");
}
VOXC_DEVICE void voxc_write_16(void *to, const uint32_t *w) {
    asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
}

/* 16 aligned bytes, with no register between. If not `inside`, it writes zeros and reads nothing. */
VOXC_DEVICE void voxc_copy_async(void *shared, const void *global, bool inside) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(voxc_shared_address(shared)), "l"(global), "r"(inside ? 16 : 0)
                 : "memory");
}

/* This thread's copies since its last commit become a group. */
VOXC_DEVICE void voxc_commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/* Waits for all of this thread's groups but the latest 0, 1 or 2. Other threads see them only after a barrier. */
VOXC_DEVICE void voxc_wait_copies(int pending) {
    if (pending == 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
    else if (pending == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
    else asm volatile("cp.async.wait_group 0;" ::: "memory");
}

/* The value of the lane whose number is this lane's xor `mask`. */
VOXC_DEVICE float voxc_shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

VOXC_DEVICE float voxc_shuffle(float value, int lane) { return __shfl_sync(~0u, value, lane); }

VOXC_DEVICE void voxc_sync_warp() { __syncwarp(); }

/* 2^x to within 2 units of the last place, in one instruction. It is exactly 0 where it would be subnormal. */
VOXC_DEVICE float voxc_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
    return x;
}

/* Both round to the nearest, and to the even one at a tie. A NaN stays a NaN. */
VOXC_DEVICE uint32_t voxc_pack_f16(float low, float high) {
    __half2 pair = __floats2half2_rn(low, high);
    return *(const uint32_t *)&pair;
}

VOXC_DEVICE uint32_t voxc_pack_bf16(float low, float high) {
    __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return *(const uint32_t *)&pair;
}

/* The same, but what would be infinite is the largest finite number of its sign. */
VOXC_DEVICE uint32_t voxc_pack_finite_bf16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* Of two pairs, half by half. The maximum keeps a NaN. Adding -0 changes no product, and sm_80 has no plain one. */
#define VOXC_ON_PAIRS(type)                                                                          \
    VOXC_DEVICE uint32_t voxc_maximum_##type(uint32_t a, uint32_t b) {                               \
        asm("max.NaN." #type "x2 %0, %1, %2;" : "=r"(a) : "r"(a), "r"(b));                           \
        return a;                                                                                    \
    }                                                                                                \
    VOXC_DEVICE uint32_t voxc_multiply_##type(uint32_t a, uint32_t b) {                              \
        asm("fma.rn." #type "x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(0x80008000u));      \
        return a;                                                                                    \
    }

VOXC_ON_PAIRS(f16)
VOXC_ON_PAIRS(bf16)

VOXC_DEVICE float voxc_low_f16(uint32_t pair) { return __low2float(*(const __half2 *)&pair); }
VOXC_DEVICE float voxc_high_f16(uint32_t pair) { return __high2float(*(const __half2 *)&pair); }
VOXC_DEVICE float voxc_low_bf16(uint32_t pair) { return __uint_as_float(pair << 16); }
VOXC_DEVICE float voxc_high_bf16(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000u); }

#endif
