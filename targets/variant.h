#include <stdio.h>
#include <string.h>

#include "voxc.h"

/* One build of the network, and the names of its files. */
typedef struct {
    const char *target, *library, *pool, *weights;
    const char *const *features; /* what the processor needs, as /proc/cpuinfo names it */
    const char *const *bundled;  /* further libraries, to be opened first and put in the context */
} VoxcVariant;

static inline int voxc_runs_here(const VoxcVariant *variant) {
    for (const char *const *feature = variant->features; *feature; feature++) {
        char word[64];
        int found = 0;
        FILE *file = fopen("/proc/cpuinfo", "r");
        if (!file) return 0;
        while (!found && fscanf(file, "%63s", word) == 1) found = strcmp(word, *feature) == 0;
        fclose(file);
        if (!found) return 0;
    }
    return 1;
}
