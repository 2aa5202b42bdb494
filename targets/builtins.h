/* What LLVM's code may call, and a system's C library lacks. Zig's own library of these is left out: it takes seconds
 * to build, and brings a slower memset and other sines along. */
#ifdef __x86_64__
/* From double to half in one rounding. The first step rounds to odd, so that the second cannot round again. */
_Float16 __truncdfhf2(double x) {
    union { double value; unsigned long long bits; } wide = {x};
    const unsigned long long dropped = (1ull << 29) - 1;
    if (wide.bits & dropped) wide.bits = (wide.bits & ~dropped) | (dropped + 1);
    union { float value; unsigned bits; } single = {(float)wide.value};
    unsigned sign = single.bits >> 16 & 0x8000, size = single.bits & 0x7FFFFFFF;
    if (size > 0x7F800000) {
        size = 0x7E00; /* NaN */
    } else if (size >= 0x477FF000) {
        size = 0x7C00; /* 65520 and more round to infinity */
    } else if (size >= 0x38800000) {
        size = (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13;
    } else { /* below 2^-14; beside 0.5, the last bit of a float is worth 2^-24 */
        single.bits = size;
        single.value += 0.5f;
        size = single.bits - 0x3F000000;
    }
    union { unsigned short bits; _Float16 value; } half = {(unsigned short)(sign | size)};
    return half.value;
}
#endif

#ifdef _WIN32
double sin(double), cos(double), ldexp(double, int);
float sinf(float), cosf(float);

/* Through a volatile, or LLVM would join the two calls into the very function that makes them. */
void sincos(double x, double *sine, double *cosine) {
    volatile double same = x;
    *sine = sin(x), *cosine = cos(same);
}

void sincosf(float x, float *sine, float *cosine) {
    volatile float same = x;
    *sine = sinf(x), *cosine = cosf(same);
}

float ldexpf(float x, int exponent) {
    volatile double wide = x;
    return (float)ldexp(wide, exponent);
}

/* Windows grows a stack only page by page. This touches each page of a new frame of %rax bytes, and keeps all registers. */
__asm__(".text\n"
        ".globl ___chkstk_ms\n"
        "___chkstk_ms:\n"
        "    push %rcx\n"
        "    push %rax\n"
        "    lea 24(%rsp), %rcx\n" /* the caller's stack pointer */
        "    neg %rax\n"
        "    add %rcx, %rax\n" /* the frame's lowest address */
        "1:  sub $4096, %rcx\n"
        "    cmp %rax, %rcx\n"
        "    cmovb %rax, %rcx\n"
        "    testb $0, (%rcx)\n"
        "    cmp %rax, %rcx\n"
        "    ja 1b\n"
        "    pop %rax\n"
        "    pop %rcx\n"
        "    ret\n");
#endif
