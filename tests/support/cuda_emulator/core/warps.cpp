/* The functions of cuda_warp.h. The lanes' layouts are those of the PTX manual, for mma.m16n8k16 and ldmatrix. */
#include "emulator.h"

namespace emulator {

template <typename To, typename From> static To bits_as(From value) { return __builtin_bit_cast(To, value); }

static float from_f16(uint16_t bits) {
    volatile float value = bits_as<half>(bits); /* g++ would go straight on to a double, in a slow library call */
    return value;
}

static float from_bf16(uint16_t bits) { return bits_as<float>(uint32_t(bits) << 16); }

const uint16_t QUIET_NAN = 0x7FFF;
static uint16_t to_f16(float value) { return isnan(value) ? QUIET_NAN : bits_as<uint16_t>(half(value)); }

static uint16_t to_bf16(float value) {
    const uint32_t bits = bits_as<uint32_t>(value);
    return isnan(value) ? QUIET_NAN : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

/* A tensor core's products are exact. It cuts each of them, and the sum so far, to 25 bits below the leading bit of the
 * largest, adds them, and cuts the result to a float. Each cut is toward zero.
 */
static void add_products(const double (&a)[16][16], const double (&b)[16], double (&sums)[16]) {
    const uint64_t EXPONENT = 0x7FFull << 52, FLOAT_BITS = ~0ull << 29;
    for (int row = 0; row < 16; row++) {
        double largest = max(fabs(sums[row]), 0x1p-300), plain = sums[row];
#pragma GCC unroll 16
        for (int term = 0; term < 16; term++) {
            largest = max(largest, fabs(a[term][row] * b[term]));
            plain += a[term][row] * b[term];
        }
        const double unit = bits_as<double>(bits_as<uint64_t>(largest) & EXPONENT) * 0x1p-25, scale = 1 / unit;
        double units = __builtin_trunc(sums[row] * scale);
#pragma GCC unroll 16
        for (int term = 0; term < 16; term++) units += __builtin_trunc(a[term][row] * b[term] * scale);
        sums[row] = fabs(plain) < INFINITY ? bits_as<double>(bits_as<uint64_t>(units * unit) & FLOAT_BITS) : plain;
    }
}

template <float widen(uint16_t)> static void multiply(Thread *lanes) {
    double a[16][16], b[8][16], d[8][16]; /* [term][row], [column][term] and [column][row] */
    for (unsigned lane = 0; lane < LANES; lane++) {
        const unsigned group = lane / 4, pair = lane % 4 * 2;
        const uint16_t *left = (const uint16_t *)lanes[lane].operands[0], *right = (const uint16_t *)lanes[lane].operands[1];
        for (int i = 0; i < 8; i++) a[pair + i % 2 + i / 4 * 8][group + i / 2 % 2 * 8] = widen(left[i]);
        for (int i = 0; i < 4; i++) b[group][pair + i % 2 + i / 2 * 8] = widen(right[i]);
        for (int i = 0; i < 4; i++) d[pair + i % 2][group + i / 2 * 8] = ((float *)lanes[lane].result)[i];
    }
    for (int column = 0; column < 8; column++) add_products(a, b[column], d[column]);
    for (unsigned lane = 0; lane < LANES; lane++)
        for (int i = 0; i < 4; i++) ((float *)lanes[lane].result)[i] = d[lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8];
    if (is_counting) count_mma();
}

template <int MATRICES, bool TRANSPOSED> static void load_matrices(Thread *lanes) {
    for (int matrix = 0; matrix < MATRICES; matrix++) {
        uint16_t rows[8][8];
        for (int row = 0; row < 8; row++) memcpy(rows[row], lanes[8 * matrix + row].operands[0], sizeof rows[row]);
        for (unsigned lane = 0; lane < LANES; lane++) {
            const unsigned group = lane / 4, pair = lane % 4 * 2;
            for (int i = 0; i < 2; i++)
                ((uint16_t *)lanes[lane].result)[2 * matrix + i] = TRANSPOSED ? rows[pair + i][group] : rows[group][pair + i];
        }
    }
}

static void check_alignment(const void *address, const char *instruction) {
    if (uintptr_t(address) % 16) fail(cudaErrorIllegalAddress, "gives %s an address that is no multiple of 16", instruction);
}

template <int MATRICES, bool TRANSPOSED> static void ldmatrix(Place place, uint32_t *result, const void *row) {
    static const Instruction instruction = {"ldmatrix", load_matrices<MATRICES, TRANSPOSED>, true};
    if (thread % LANES < 8 * MATRICES) {
        check_alignment(row, instruction.name);
        use_shared(WARP_READ, row, 16);
        if (is_counting) trace(MATRIX_LOAD, place, row, 16);
    }
    run_with_warp(instruction, place, result, row, nullptr);
}

static void shuffle(Thread *lanes) {
    for (unsigned lane = 0; lane < LANES; lane++) {
        const unsigned source = *(const int *)lanes[lane].operands[1];
        *(float *)lanes[lane].result = *(const float *)lanes[source % LANES].operands[0];
    }
}

static const Instruction MMA_F16 = {"mma", multiply<from_f16>, true}, MMA_BF16 = {"mma", multiply<from_bf16>, true};
static const Instruction SHUFFLE = {"a shuffle", shuffle}, SYNC_WARP = {"the warp's barrier", [](Thread *) { order_warp(); }};

struct Copy { void *to; const void *from; long group; };
static struct { List<Copy> copies; long groups; } in_flight[MOST_THREADS];

void forget_copies(unsigned threads) {
    for (unsigned number = 0; number < threads; number++) in_flight[number].copies.count = 0;
}

}  // namespace emulator

using namespace emulator;

void voxc_mma_f16(float *d, const uint32_t *a, const uint32_t *b) { run_with_warp(MMA_F16, CALLER, d, a, b); }
void voxc_mma_bf16(float *d, const uint32_t *a, const uint32_t *b) { run_with_warp(MMA_BF16, CALLER, d, a, b); }

void voxc_ldmatrix_x4(uint32_t *r, const void *row) { ldmatrix<4, false>(CALLER, r, row); }
void voxc_ldmatrix_x4_trans(uint32_t *r, const void *row) { ldmatrix<4, true>(CALLER, r, row); }
void voxc_ldmatrix_x2(uint32_t *r, const void *row) { ldmatrix<2, false>(CALLER, r, row); }
void voxc_ldmatrix_x2_trans(uint32_t *r, const void *row) { ldmatrix<2, true>(CALLER, r, row); }

void voxc_copy_async(void *shared, const void *global, bool inside) {
    check_alignment(shared, "cp.async");
    use_shared(START_COPY, shared, 16);
    if (is_counting) trace(SHARED_COPY, CALLER, shared, 16);
    if (inside) {
        check_alignment(global, "cp.async");
        if (!is_global(global, 16)) fail(cudaErrorIllegalAddress, "copies from outside any allocation");
        if (is_counting) trace(GLOBAL_LOAD, CALLER, global, 16);
    }
    memset(shared, 0xFF, 16);
    in_flight[thread].copies.add({shared, inside ? global : nullptr, in_flight[thread].groups});
}

void voxc_commit_copies() { in_flight[thread].groups++; }

void voxc_wait_copies(int pending) {
    if (pending < 0 || pending > 2) fail(cudaErrorLaunchFailure, "leaves %d groups of copies pending, not 0, 1 or 2", pending);
    auto &[copies, groups] = in_flight[thread];
    size_t kept = 0;
    for (const Copy &copy : copies)
        if (copy.group < groups - pending) {
            use_shared(END_COPY, copy.to, 16);
            copy.from ? memcpy(copy.to, copy.from, 16) : memset(copy.to, 0, 16);
        } else
            copies.items[kept++] = copy;
    copies.count = kept;
}

static float shuffled(Place place, float value, int lane) {
    float result;
    run_with_warp(SHUFFLE, place, &result, &value, &lane);
    return result;
}

float voxc_shuffle_xor(float value, int mask) { return shuffled(CALLER, value, thread ^ mask); }
float voxc_shuffle(float value, int lane) { return shuffled(CALLER, value, lane); }

void voxc_sync_warp() { run_with_warp(SYNC_WARP, CALLER, nullptr, nullptr, nullptr); }

uint32_t voxc_pack_f16(float low, float high) { return to_f16(low) | uint32_t(to_f16(high)) << 16; }
uint32_t voxc_pack_bf16(float low, float high) { return to_bf16(low) | uint32_t(to_bf16(high)) << 16; }

uint32_t voxc_pack_finite_bf16(float low, float high) {
    const auto finite = [](float value) { return fabsf(value) > 0x1.FEp127f ? copysignf(0x1.FEp127f, value) : value; };
    return voxc_pack_bf16(finite(low), finite(high));
}

static float greater(float a, float b) { return a > b || isnan(a) ? a : b; }
static float product(float a, float b) { return a * b; }

template <float widen(uint16_t), uint16_t narrow(float)> static uint32_t on_pairs(float function(float, float), uint32_t a, uint32_t b) {
    return narrow(function(widen(a), widen(b))) | uint32_t(narrow(function(widen(a >> 16), widen(b >> 16)))) << 16;
}

uint32_t voxc_maximum_f16(uint32_t a, uint32_t b) { return on_pairs<from_f16, to_f16>(greater, a, b); }
uint32_t voxc_maximum_bf16(uint32_t a, uint32_t b) { return on_pairs<from_bf16, to_bf16>(greater, a, b); }
uint32_t voxc_multiply_f16(uint32_t a, uint32_t b) { return on_pairs<from_f16, to_f16>(product, a, b); }
uint32_t voxc_multiply_bf16(uint32_t a, uint32_t b) { return on_pairs<from_bf16, to_bf16>(product, a, b); }

float voxc_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

float voxc_low_f16(uint32_t pair) { return from_f16(pair); }
float voxc_high_f16(uint32_t pair) { return from_f16(pair >> 16); }
float voxc_low_bf16(uint32_t pair) { return from_bf16(pair); }
float voxc_high_bf16(uint32_t pair) { return from_bf16(pair >> 16); }
