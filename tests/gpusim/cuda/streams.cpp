#include "cuda/streams.h"

#include <signal.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "cuda/capture.h"

using Clock = std::chrono::steady_clock;

struct CUstream_st {
  int device, priority;
  std::deque<std::function<void()>> queue;
  uint64_t submitted = 0, finished = 0;
  std::condition_variable has_work;
};

// A recorded event is a position in a stream's queue.
struct CUevent_st {
  int device;
  cudaStream_t stream = nullptr;
  uint64_t position = 0;
  std::shared_ptr<Clock::time_point> time;
};

namespace gpusim {
namespace {

constexpr size_t kQueueDepth = 1024;  // about what a GPU accepts before a launch blocks

// Never destroyed, since threads outlive static destructors.
struct Shared {
  std::mutex mutex;
  std::condition_variable progress;
  std::vector<cudaStream_t> streams;
  cudaStream_t defaults[kMaxGpus] = {};
}& shared = *new Shared;
std::atomic<bool> exiting;
std::atomic<int> working;

using Lock = std::unique_lock<std::mutex>;

cudaStream_t create(int priority) { return shared.streams.emplace_back(new CUstream_st{current_device, priority}); }

cudaStream_t resolve(cudaStream_t stream) {
  if (stream && stream != cudaStreamLegacy && stream != cudaStreamPerThread) return stream;
  cudaStream_t& own = shared.defaults[current_device];
  return own ? own : own = create(0);
}

void serve(cudaStream_t stream) {
  for (Lock lock(shared.mutex);;) {
    stream->has_work.wait(lock, [&] { return !stream->queue.empty(); });
    std::function<void()> work = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    working++;
    if (!halted()) work();
    work = nullptr;
    working--;
    lock.lock();
    stream->finished++;
    shared.progress.notify_all();
  }
}

// Queued kernels are torch's code, and must be out of it before its statics are destroyed.
void stop_at_exit() {
  exiting = true;
  while (working && start() == cudaSuccess) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

void start_thread(cudaStream_t stream) {
  [[maybe_unused]] static int once = atexit(stop_at_exit);
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // signals belong to the program's own threads
  std::thread(serve, stream).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

cudaError_t wait_for(Lock& lock, cudaStream_t stream, uint64_t position) {
  shared.progress.wait(lock, [&] { return !stream || stream->finished >= position; });
  return sticky_error();
}

bool is_reached(cudaEvent_t event) {
  Lock lock(shared.mutex);
  return !event->stream || event->stream->finished >= event->position;
}

cudaError_t wait_for(const CUevent_st& event) {
  Lock lock(shared.mutex);
  return wait_for(lock, event.stream, event.position);
}

}  // namespace

bool halted() { return exiting || sticky_error(); }

void enqueue(cudaStream_t stream, std::function<void()> work) {
  if (is_captured(stream)) return;
  Lock lock(shared.mutex);
  stream = resolve(stream);
  shared.progress.wait(lock, [&] { return stream->queue.size() < kQueueDepth; });
  if (stream->submitted++ == 0) start_thread(stream);
  stream->queue.push_back(std::move(work));
  stream->has_work.notify_one();
}

void in_order(cudaStream_t stream, std::function<void()> work) {
  gpusim_is_idle(stream) ? work() : enqueue(stream, std::move(work));
}

cudaError_t synchronize(cudaStream_t stream) {
  Lock lock(shared.mutex);
  stream = resolve(stream);
  return wait_for(lock, stream, stream->submitted);
}

cudaError_t synchronize_device(int device) {
  Lock lock(shared.mutex);
  std::vector<std::pair<cudaStream_t, uint64_t>> ends;
  for (cudaStream_t stream : shared.streams)
    if (stream->device == device) ends.emplace_back(stream, stream->submitted);
  for (auto [stream, position] : ends) wait_for(lock, stream, position);
  return sticky_error();
}

EXPORT bool gpusim_is_idle(cudaStream_t stream) {
  if (is_captured(stream)) return false;
  Lock lock(shared.mutex);
  stream = resolve(stream);
  return stream->finished == stream->submitted;
}

EXPORT void gpusim_enqueue(cudaStream_t stream, void (*work)(void*), void* data) {
  enqueue(stream, [=] { work(data); });
}

EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  TRY(enter());
  Lock lock(shared.mutex);
  *stream = create(priority);
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

EXPORT cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
EXPORT cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

EXPORT cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  TRY(enter());
  Lock lock(shared.mutex);
  *priority = resolve(stream)->priority;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamQuery(cudaStream_t stream) {
  TRY(enter());
  TRY(check_capture());
  return gpusim_is_idle(stream) ? cudaSuccess : cudaErrorNotReady;
}

EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  TRY(enter());
  TRY(check_capture());
  TRY(synchronize(stream));
  return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceSynchronize() {
  TRY(enter());
  TRY(check_capture());
  TRY(synchronize_device(current_device));
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  TRY(enter());
  if (!is_reached(event)) enqueue(stream, [recorded = *event] { wait_for(recorded); });
  return cudaSuccess;
}

EXPORT cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  TRY(enter());
  gpusim_enqueue(stream, function, data);
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  TRY(enter());
  *event = new CUevent_st{current_device};
  if (!(flags & cudaEventDisableTiming)) (*event)->time = std::make_shared<Clock::time_point>();
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

EXPORT cudaError_t cudaEventDestroy(cudaEvent_t event) {
  TRY(enter());
  delete event;
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  TRY(enter());
  if (event->time) in_order(stream, [time = event->time] { *time = Clock::now(); });
  Lock lock(shared.mutex);
  stream = resolve(stream);
  if (stream->device != event->device) return fail(cudaErrorInvalidResourceHandle);
  event->stream = stream;
  event->position = stream->submitted;
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t s, unsigned) { return cudaEventRecord(e, s); }

EXPORT cudaError_t cudaEventQuery(cudaEvent_t event) {
  TRY(start());
  TRY(sticky_error());
  TRY(check_capture());
  return is_reached(event) ? cudaSuccess : cudaErrorNotReady;
}

EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  TRY(start());
  TRY(check_capture());
  TRY(wait_for(*event));
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t from, cudaEvent_t to) {
  TRY(enter());
  if (!from->time || !to->time || !from->stream || !to->stream) return fail(cudaErrorInvalidResourceHandle);
  if (!is_reached(from) || !is_reached(to)) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(*to->time - *from->time).count();
  return cudaSuccess;
}

}  // namespace gpusim
