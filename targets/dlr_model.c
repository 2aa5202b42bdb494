/* A functional model of the DPU: its routines' results, computed slowly on the host. A call outside the library's
 * limits aborts, where the library itself might give a wrong number. The file includes itself once for each type. */
#ifndef T

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dlr.h"

#define JOIN(a, b) a##b
#define NAME(routine, type) JOIN(routine, type)
#define ROUTINE(routine) void NAME(routine, TYPE)
#define EACH(index, count) for (int64_t index = 0; index < (int64_t)(count); index++)

#define REQUIRE(condition) ((condition) ? (void)0 : overstep(__func__, #condition))
#define REQUIRE_QUIET() REQUIRE(rigor == 0 && verbose == 0)
/* The sizes of the result and of one input, and that they do not overlap. */
#define REQUIRE_ARRAYS(out_elements, input, elements)                                                                  \
    (REQUIRE(is_tensor(out, out_elements) && is_tensor(input, elements)),                                              \
     REQUIRE(are_apart(out, sizeof(T) * (out_elements), input, sizeof(T) * (elements))))
#define REQUIRE_WINDOW()                                                                                               \
    (REQUIRE(kernel_size > 0 && stride > 0 && 2 * padding <= kernel_size),                                             \
     REQUIRE(in_size + 2 * padding + stride < 65536))
#define REQUIRE_FLOOR_FORMULA()                                                                                        \
    REQUIRE(in_size + 2 * padding >= kernel_size && out_size == (in_size + 2 * padding - kernel_size) / stride + 1)

static void overstep(const char *routine, const char *condition) {
    fprintf(stderr, "the DPU's functional model: %s needs %s\n", routine, condition);
    abort();
}

static int is_tensor(const void *data, int64_t elements) { return data && elements > 0 && elements < INT64_C(1) << 31; }

static int are_apart(const void *a, size_t a_bytes, const void *b, size_t b_bytes) {
    return (uintptr_t)a + a_bytes <= (uintptr_t)b || (uintptr_t)b + b_bytes <= (uintptr_t)a;
}

static int64_t squares(int64_t count, int64_t side) { return count * side * side; }

static int is_inside(int64_t at, int64_t size) { return at >= 0 && at < size; }

#define T int
#define TYPE Int
#include "dlr_model.c"
#define T float
#define TYPE Float
#include "dlr_model.c"
#define T double
#define TYPE Double
#include "dlr_model.c"

#else

ROUTINE(Convolution2d)(T *out, const T *in, const T *kernel, const T *bias, uint16_t out_size, uint16_t in_size,
                       uint8_t kernel_size, uint16_t bias_size, uint16_t in_channel, uint16_t out_channel,
                       uint8_t stride, uint8_t padding, int rigor, int verbose) {
    REQUIRE_QUIET(), REQUIRE_WINDOW(), REQUIRE_FLOOR_FORMULA();
    REQUIRE(kernel_size % 2 == 1);
    REQUIRE(bias_size == 0 || (bias && bias_size == out_channel));
    REQUIRE_ARRAYS(squares(out_channel, out_size), in, squares(in_channel, in_size));
    REQUIRE_ARRAYS(squares(out_channel, out_size), kernel, out_channel * squares(in_channel, kernel_size));
    EACH(filter, out_channel) {
        T *image = out + squares(filter, out_size);
        EACH(pixel, squares(1, out_size)) image[pixel] = bias_size ? bias[filter] : 0;
        EACH(channel, in_channel) EACH(i, kernel_size) EACH(j, kernel_size) {
            T weight = *kernel++;
            EACH(y, out_size) EACH(x, out_size) {
                int64_t row = y * stride + i - padding, column = x * stride + j - padding;
                if (is_inside(row, in_size) && is_inside(column, in_size))
                    image[y * out_size + x] += weight * in[(channel * in_size + row) * in_size + column];
            }
        }
    }
}

ROUTINE(Deconvolution2d)(T *out, const T *in, const T *kernel, const T *bias, uint16_t out_size, uint16_t in_size,
                         uint8_t kernel_size, uint8_t bias_size, uint16_t in_channel, uint16_t out_channel,
                         uint8_t stride, uint8_t padding, int rigor, int verbose) {
    REQUIRE_QUIET(), REQUIRE_WINDOW();
    REQUIRE(padding == 0);
    REQUIRE(out_size == (in_size - 1) * stride + kernel_size);
    REQUIRE(bias ? bias_size == out_channel : bias_size == 0);
    REQUIRE_ARRAYS(squares(out_channel, out_size), in, squares(in_channel, in_size));
    REQUIRE_ARRAYS(squares(out_channel, out_size), kernel, out_channel * squares(in_channel, kernel_size));
    EACH(filter, out_channel) EACH(pixel, squares(1, out_size))
        out[squares(filter, out_size) + pixel] = bias_size ? bias[filter] : 0;
    EACH(channel, in_channel) EACH(filter, out_channel) EACH(i, kernel_size) EACH(j, kernel_size) {
        T weight = *kernel++, *corner = out + (filter * out_size + i) * out_size + j;
        EACH(y, in_size) EACH(x, in_size)
            corner[(y * out_size + x) * stride] += weight * in[(channel * in_size + y) * in_size + x];
    }
}

#define POOLING(start, take, result)                                                                                   \
    REQUIRE_QUIET(), REQUIRE_WINDOW(), REQUIRE_FLOOR_FORMULA();                                                        \
    REQUIRE(kernel_size % 2 == 0);                                                                                     \
    REQUIRE(ceil_mode == 0);                                                                                           \
    REQUIRE_ARRAYS(squares(channel, out_size), in, squares(channel, in_size));                                         \
    EACH(plane, channel) EACH(y, out_size) EACH(x, out_size) {                                                         \
        T total = start;                                                                                               \
        EACH(i, kernel_size) EACH(j, kernel_size) {                                                                    \
            int64_t row = y * stride + i - padding, column = x * stride + j - padding;                                 \
            if (!is_inside(row, in_size) || !is_inside(column, in_size)) continue;                                     \
            T value = in[(plane * in_size + row) * in_size + column];                                                  \
            take;                                                                                                      \
        }                                                                                                              \
        *out++ = result;                                                                                               \
    }

ROUTINE(Pooling2dMax)(T *out, const T *in, uint16_t out_size, uint16_t in_size, uint8_t kernel_size, uint16_t channel,
                      uint8_t stride, uint8_t padding, int ceil_mode, int rigor, int verbose) {
    POOLING(-255, (REQUIRE(!(value < -255)), total = value > total ? value : total), total)
}

ROUTINE(Pooling2dAvg)(T *out, const T *in, uint16_t out_size, uint16_t in_size, uint8_t kernel_size, uint16_t channel,
                      uint8_t stride, uint8_t padding, int ceil_mode, int rigor, int verbose) {
    POOLING(0, total += value, total / (T)(kernel_size * kernel_size))
}

ROUTINE(LinearNd)(T *out, const T *in, const T *weight, const T *bias, uint16_t out_size, uint16_t in_size,
                  uint16_t bias_size, uint8_t rows, int rigor, int verbose) {
    REQUIRE_QUIET();
    REQUIRE(bias_size == 0 || (bias && bias_size == out_size));
    REQUIRE_ARRAYS(rows * out_size, in, rows * in_size);
    REQUIRE_ARRAYS(rows * out_size, weight, (int64_t)out_size * in_size);
    EACH(row, rows) EACH(feature, out_size) {
        T total = bias_size ? bias[feature] : 0;
        EACH(term, in_size) total += in[row * in_size + term] * weight[feature * in_size + term];
        *out++ = total;
    }
}

#define REQUIRE_CHANNELS() (REQUIRE_QUIET(), REQUIRE_ARRAYS((int64_t)size * channel, in, (int64_t)size * channel))

ROUTINE(Norm1dBatch)(T *out, const T *in, const T *mean, const T *variance, const T *scale, const T *bias,
                     uint32_t size, uint16_t scale_size, uint16_t bias_size, uint16_t channel, float epsilon, int rigor,
                     int verbose) {
    REQUIRE_CHANNELS();
    REQUIRE(scale_size == 0 || (scale && scale_size == channel));
    REQUIRE(bias_size == 0 || (bias && bias_size == channel));
    EACH(own, channel) {
        __typeof__(variance[0] + epsilon) deviation = sqrt(variance[own] + epsilon);
        T factor = scale_size ? scale[own] : 1, shift = bias_size ? bias[own] : 0;
        EACH(element, size) *out++ = (T)((*in++ - mean[own]) / deviation * factor + shift);
    }
}

ROUTINE(Concat2d)(T *out, const T *a, const T *b, uint16_t a_rows, uint16_t a_columns, uint16_t b_rows,
                  uint16_t b_columns, uint8_t dim, int rigor, int verbose) {
    int64_t a_size = (int64_t)a_rows * a_columns, b_size = (int64_t)b_rows * b_columns, runs = dim ? a_rows : 1;
    REQUIRE_QUIET();
    REQUIRE(dim == 0 ? a_columns == b_columns : dim == 1 && a_rows == b_rows);
    REQUIRE_ARRAYS(a_size + b_size, a, a_size), REQUIRE_ARRAYS(a_size + b_size, b, b_size);
    EACH(run, runs) {
        EACH(element, a_size / runs) *out++ = *a++;
        EACH(element, b_size / runs) *out++ = *b++;
    }
}

ROUTINE(ActivationReLu)(T *out, const T *in, uint32_t size, uint16_t channel, int rigor, int verbose) {
    REQUIRE_CHANNELS();
    EACH(at, size * channel) out[at] = in[at] <= 0 ? 0 : in[at]; /* a NaN stays */
}

ROUTINE(ActivationSigmoid)(T *out, const T *in, uint32_t size, uint16_t channel, int rigor, int verbose) {
    REQUIRE_CHANNELS();
    EACH(at, size * channel) out[at] = (T)(1 / (1 + exp(-(double)in[at])));
}

ROUTINE(ActivationTanh)(T *out, const T *in, uint32_t size, uint16_t channel, int rigor, int verbose) {
    REQUIRE_CHANNELS();
    EACH(at, size * channel) out[at] = (T)tanh(in[at]);
}

ROUTINE(ActivationLeakyReLu)(T *out, const T *in, uint32_t size, uint16_t channel, uint32_t slope, int rigor,
                             int verbose) {
    float factor;
    memcpy(&factor, &slope, sizeof factor);
    REQUIRE_CHANNELS();
    REQUIRE(sizeof(T) == sizeof(float));
    EACH(at, size * channel) {
        float value = (float)in[at];
        REQUIRE(isnan(value) || (double)value == (double)in[at]);
        out[at] = (T)(value < 0 ? value * factor : value);
    }
}

#undef T
#undef TYPE
#endif
