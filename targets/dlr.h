/* The routines of the Deep Learning Routines library, version 1.4, that voxc calls. docs/targets.md gives their limits. */
#ifndef VOXC_DLR_H
#define VOXC_DLR_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define DLR_DECLARE(T, Type)                                                                                           \
    void Convolution2d##Type(T *out, const T *in, const T *kernel, const T *bias, uint16_t out_size, uint16_t in_size, \
                             uint8_t kernel_size, uint16_t bias_size, uint16_t in_channel, uint16_t out_channel,       \
                             uint8_t stride, uint8_t padding, int rigor, int verbose);                                 \
    void Deconvolution2d##Type(T *out, const T *in, const T *kernel, const T *bias, uint16_t out_size,                 \
                               uint16_t in_size, uint8_t kernel_size, uint8_t bias_size, uint16_t in_channel,          \
                               uint16_t out_channel, uint8_t stride, uint8_t padding, int rigor, int verbose);         \
    void Pooling2dMax##Type(T *out, const T *in, uint16_t out_size, uint16_t in_size, uint8_t kernel_size,             \
                            uint16_t channel, uint8_t stride, uint8_t padding, int ceil_mode, int rigor, int verbose); \
    void Pooling2dAvg##Type(T *out, const T *in, uint16_t out_size, uint16_t in_size, uint8_t kernel_size,             \
                            uint16_t channel, uint8_t stride, uint8_t padding, int ceil_mode, int rigor, int verbose); \
    void LinearNd##Type(T *out, const T *in, const T *weight, const T *bias, uint16_t out_size, uint16_t in_size,      \
                        uint16_t bias_size, uint8_t rows, int rigor, int verbose);                                     \
    void Norm1dBatch##Type(T *out, const T *in, const T *mean, const T *variance, const T *scale, const T *bias,       \
                           uint32_t size, uint16_t scale_size, uint16_t bias_size, uint16_t channel, float epsilon,    \
                           int rigor, int verbose);                                                                    \
    void Concat2d##Type(T *out, const T *a, const T *b, uint16_t a_rows, uint16_t a_columns, uint16_t b_rows,          \
                        uint16_t b_columns, uint8_t dim, int rigor, int verbose);                                      \
    void ActivationReLu##Type(T *out, const T *in, uint32_t size, uint16_t channel, int rigor, int verbose);           \
    void ActivationSigmoid##Type(T *out, const T *in, uint32_t size, uint16_t channel, int rigor, int verbose);        \
    void ActivationTanh##Type(T *out, const T *in, uint32_t size, uint16_t channel, int rigor, int verbose);           \
    void ActivationLeakyReLu##Type(T *out, const T *in, uint32_t size, uint16_t channel, uint32_t slope, int rigor,    \
                                   int verbose);

DLR_DECLARE(int, Int)
DLR_DECLARE(float, Float)
DLR_DECLARE(double, Double)

#ifdef __cplusplus
}
#endif
#endif
