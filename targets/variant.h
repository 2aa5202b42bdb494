#ifndef VOXC_VARIANT_H
#define VOXC_VARIANT_H

#include <stdio.h>
#include <string.h>

/* One build of the network, and the names of its files. */
typedef struct {
    const char *target, *library, *pool, *weights;
    const char *const *features; /* what the processor needs, as /proc/cpuinfo names it */
    const char *const *bundled;  /* further libraries, to be opened first and put in the context */
    const char *system, *architecture;
} VoxcVariant;

#if defined(__x86_64__) || defined(_M_X64)
#define VOXC_ARCHITECTURE "x86_64"
#elif defined(__aarch64__) || defined(_M_ARM64)
#define VOXC_ARCHITECTURE "aarch64"
#else
#define VOXC_ARCHITECTURE "other"
#endif

#if defined(_WIN32)
#define VOXC_SYSTEM "windows"
#include <intrin.h>

#ifdef __GNUC__
__attribute__((target("xsave")))
#endif
static inline int voxc_has_feature(const char *feature) {
    /* Where CPUID tells of each, and which registers the system must save for it, as bits of XCR0. */
    static const struct { const char *name; unsigned leaf, word, bit, saved, subleaf; } known[] = {
        {"fma", 1, 2, 12, 6, 0},           {"movbe", 1, 2, 22, 0, 0},         {"avx", 1, 2, 28, 6, 0},
        {"f16c", 1, 2, 29, 6, 0},          {"abm", 0x80000001, 2, 5, 0, 0},   {"bmi1", 7, 1, 3, 0, 0},
        {"avx2", 7, 1, 5, 6, 0},           {"bmi2", 7, 1, 8, 0, 0},           {"avx512f", 7, 1, 16, 0xE6, 0},
        {"avx512dq", 7, 1, 17, 0xE6, 0},   {"avx512cd", 7, 1, 28, 0xE6, 0},   {"avx512bw", 7, 1, 30, 0xE6, 0},
        {"avx512vl", 7, 1, 31, 0xE6, 0},   {"sse4a", 0x80000001, 2, 6, 0, 0}, {"avx512_bf16", 7, 0, 5, 0xE6, 1},
    };
    int words[4];
    __cpuidex(words, 1, 0);
    unsigned saved = words[2] >> 27 & 1 ? (unsigned)_xgetbv(0) : 0;
    for (size_t index = 0; index < sizeof known / sizeof *known; index++) {
        if (strcmp(known[index].name, feature)) continue;
        __cpuidex(words, (int)(known[index].leaf & 0x80000000), 0); /* the highest leaf of its range */
        if ((unsigned)words[0] < known[index].leaf || (saved & known[index].saved) != known[index].saved) return 0;
        __cpuidex(words, (int)known[index].leaf, (int)known[index].subleaf);
        return words[known[index].word] >> known[index].bit & 1;
    }
    return 0;
}

#elif defined(__APPLE__)
#define VOXC_SYSTEM "macos"

/* Apple's processors have all of these, since the M1. */
static inline int voxc_has_feature(const char *feature) {
    char word[64];
    snprintf(word, sizeof word, " %s ", feature);
    return strstr(" fp asimd fphp asimdhp asimddp asimdrdm atomics crc32 lrcpc ", word) != NULL;
}

#else
#define VOXC_SYSTEM "linux"

static inline int voxc_has_feature(const char *feature) {
    char word[64];
    int found = 0;
    FILE *file = fopen("/proc/cpuinfo", "r");
    if (!file) return 0;
    while (!found && fscanf(file, "%63s", word) == 1) found = strcmp(word, feature) == 0;
    fclose(file);
    return found;
}
#endif

static inline int voxc_runs_here(const VoxcVariant *variant) {
    if (strcmp(variant->system, VOXC_SYSTEM) || strcmp(variant->architecture, VOXC_ARCHITECTURE)) return 0;
    for (const char *const *feature = variant->features; *feature; feature++)
        if (!voxc_has_feature(*feature)) return 0;
    return 1;
}

#endif
