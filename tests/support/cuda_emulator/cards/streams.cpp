/* Streams, events and graphs. Any number is a stream. A capture holds the work of one stream, and is invalidated by what
 * CUDA forbids in its modes other than the relaxed one: its thread allocating or freeing, a wait for its stream, and its
 * stream waiting for an event from outside it. So it is by a synchronous copy.
 */
#include <time.h>

#include "cards.h"

struct EmulatedEvent { double milliseconds; unsigned long long capture; };
struct EmulatedGraph { emulator::List<emulator::Work> work; int owners; };

namespace emulator {

struct Capture { cudaStream_t stream; pthread_t thread; unsigned long long number; EmulatedGraph *graph; bool is_spoilt; };

static List<Capture> captures;
static unsigned long long captures_begun;

static cudaError_t on_stream(cudaStream_t stream) {
    return status(setting("EMULATED_STREAM", (long)stream) == (long)stream ? 0 : cudaErrorInvalidResourceHandle);
}

static Capture *capture_of(cudaStream_t stream) {
    for (Capture &each : captures)
        if (each.stream == stream) return &each;
    return nullptr;
}

static cudaError_t spoil(Capture *capture, cudaError_t error) { return capture->is_spoilt = true, status(error); }

static cudaError_t outside_captures() {
    for (Capture &each : captures)
        if (pthread_equal(each.thread, pthread_self())) return spoil(&each, cudaErrorStreamCaptureUnsupported);
    return cudaSuccess;
}

static cudaError_t submit(const Work &work, cudaStream_t stream, bool can_be_captured) {
    if (on_stream(stream)) return last_error;
    Capture *capture = capture_of(stream);
    if (!capture) return perform(work);
    if (capture->is_spoilt) return status(cudaErrorStreamCaptureInvalidated);
    if (!can_be_captured) return spoil(capture, cudaErrorStreamCaptureUnsupported);
    capture->graph->work.add(work);
    return cudaSuccess;
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) { return *stream = malloc(1), cudaSuccess; }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return free(stream), cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    Lock lock;
    tally.waits++;
    if (Capture *capture = capture_of(stream)) return spoil(capture, cudaErrorStreamCaptureUnsupported);
    return outside_captures() ? last_error : on_stream(stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    Lock lock;
    Capture *capture = capture_of(stream);
    if (capture && event->capture != capture->number) return spoil(capture, cudaErrorStreamCaptureIsolation);
    return !capture && event->capture ? status(cudaErrorCapturedEvent) : on_stream(stream);
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    *event = (cudaEvent_t)malloc(sizeof **event);
    **event = {NAN, 0};
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return free(event), cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    Lock lock;
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    Capture *capture = capture_of(stream);
    *event = capture ? EmulatedEvent{NAN, capture->number} : EmulatedEvent{now.tv_sec * 1e3 + now.tv_nsec / 1e6, 0};
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = end->milliseconds - start->milliseconds;
    return status(isnan(*milliseconds) ? cudaErrorInvalidResourceHandle : 0);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    Lock lock;
    if (!stream) return status(cudaErrorStreamCaptureUnsupported);
    if (capture_of(stream)) return status(cudaErrorIllegalState);
    captures.add({stream, pthread_self(), ++captures_begun, (EmulatedGraph *)calloc(1, sizeof(EmulatedGraph)), false});
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    Lock lock;
    Capture *found = capture_of(stream);
    if (!found) return status(cudaErrorIllegalState);
    Capture capture = *found;
    *found = captures.items[--captures.count];
    capture.graph->owners = 1;
    *graph = capture.is_spoilt ? nullptr : capture.graph;
    return capture.is_spoilt ? cudaGraphDestroy(capture.graph), status(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *state, unsigned long long *number) {
    Lock lock;
    Capture *capture = capture_of(stream);
    *state = !capture ? cudaStreamCaptureStatusNone : capture->is_spoilt ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    if (capture) *number = capture->number;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long) {
    return graph->owners++, *ready = graph, cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    Lock lock;
    tally.replays++;
    for (const Work &work : graph->work)
        if (submit(work, stream, true)) return last_error;
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    if (!--graph->owners) free(graph->work.items), free(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return cudaGraphDestroy(graph); }
