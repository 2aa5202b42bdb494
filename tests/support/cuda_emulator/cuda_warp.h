/* The twin of targets/cuda_warp.h. It is included first, and has the same guard. core/warps.cpp has the functions. */
#ifndef VOXC_CUDA_WARP_H
#define VOXC_CUDA_WARP_H
#include <stdint.h>

void voxc_mma_f16(float *d, const uint32_t *a, const uint32_t *b);
void voxc_mma_bf16(float *d, const uint32_t *a, const uint32_t *b);
void voxc_ldmatrix_x4(uint32_t *r, const void *row);
void voxc_ldmatrix_x4_trans(uint32_t *r, const void *row);
void voxc_ldmatrix_x2(uint32_t *r, const void *row);
void voxc_ldmatrix_x2_trans(uint32_t *r, const void *row);
#define voxc_write_4 voxc_store_4 /* of cuda_kernels.h */
#define voxc_write_8 voxc_store_8
#define voxc_write_16 voxc_store_16
void voxc_copy_async(void *shared, const void *global, bool inside);
void voxc_commit_copies();
void voxc_wait_copies(int pending);
float voxc_shuffle_xor(float value, int mask);
float voxc_shuffle(float value, int lane);
void voxc_sync_warp();
float voxc_exp2(float x);
uint32_t voxc_pack_f16(float low, float high);
uint32_t voxc_pack_bf16(float low, float high);
uint32_t voxc_pack_finite_bf16(float low, float high);
uint32_t voxc_maximum_f16(uint32_t a, uint32_t b);
uint32_t voxc_maximum_bf16(uint32_t a, uint32_t b);
uint32_t voxc_multiply_f16(uint32_t a, uint32_t b);
uint32_t voxc_multiply_bf16(uint32_t a, uint32_t b);
float voxc_low_f16(uint32_t pair);
float voxc_high_f16(uint32_t pair);
float voxc_low_bf16(uint32_t pair);
float voxc_high_bf16(uint32_t pair);

#endif
