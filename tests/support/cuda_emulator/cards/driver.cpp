/* Which cards there are and which is current, from CUDA's runtime and from its driver. */
#include <stdio.h>

#include "cards.h"

using namespace emulator;

static int contexts_made; /* a bit for each GPU */
static const char CARD_NAME[] = "the emulator";

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *facts, int) {
    *facts = {"", capability() / 10, capability() % 10};
    strcpy(facts->name, CARD_NAME);
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = current();
    return status(setting("EMULATED_STATUS", 0));
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= card_count()) return status(cudaErrorInvalidDevice);
    context = device + 1;
    contexts_made |= 1 << device;
    return cudaSuccess;
}

cudaError_t cudaGetLastError() {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorIllegalAddress || error == cudaErrorLaunchFailure ? failure : "an emulated error";
}

extern "C" {

int cuInit(unsigned) { return card_count() ? 0 : 100; }
int cuDriverGetVersion(int *version) { return *version = setting("EMULATED_DRIVER", 13000), 0; }
int cuDeviceGetCount(int *count) { return *count = card_count(), 0; }
int cuDeviceGet(int *device, int number) { return *device = number, 0; }
int cuDeviceGetName(char *name, int bytes, int) { return snprintf(name, bytes, "%s", CARD_NAME), 0; }
int cuCtxGetCurrent(long *found) { return *found = context, 0; }
int cuCtxSetCurrent(long given) { return context = given, 0; }
int cuCtxGetDevice(int *device) { return *device = context - 1, context ? 0 : 201; }

/* A small card, of 20 multiprocessors. */
int cuDeviceGetAttribute(int *value, int attribute, int) {
    switch (attribute) {
        case 13: return *value = 1500000, 0;     /* its clock, in kHz */
        case 16: return *value = 20, 0;          /* multiprocessors */
        case 36: return *value = 6000000, 0;     /* the memory's clock, in kHz */
        case 37: return *value = 128, 0;         /* the memory's bus, in bits */
        case 38: return *value = 4 << 20, 0;     /* L2 */
        case 75: return *value = capability() / 10, 0;
        case 76: return *value = capability() % 10, 0;
        case 81: return *value = most_shared_bytes() + (capability() >= 80 ? 1 << 10 : 0), 0;
        case 97: return *value = most_shared_bytes(), 0;
        default: return 1;
    }
}

/* For the tests. */
int emulated_contexts_made() { return __atomic_exchange_n(&contexts_made, 0, __ATOMIC_SEQ_CST); }
int emulated_cards_used() { return __atomic_exchange_n(&cards_used, 0, __ATOMIC_SEQ_CST); }
void *emulated_tally(size_t large) { return large_bytes = large, &tally; }

}
