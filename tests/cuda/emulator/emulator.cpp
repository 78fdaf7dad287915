// The scheduler. Blocks run one after another, and a block's threads are fibres.
//
// A warp runs as far as it can before the next one starts, and the order of warps and of lanes flips
// from block to block, so a missing barrier shows whichever way its hazard points. Shared memory
// starts as NaN, and AddressSanitizer guards what the launch did not ask for. An asynchronous copy
// spoils its destination when it starts, and arrives only when it is waited for.
#include <sanitizer/asan_interface.h>
#include <torch/headeronly/util/Half.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "cuda_fp16.h"
#include "ptx.h"

dim3 threadIdx, blockIdx, gridDim;
alignas(128) unsigned char lit_shift_shared_memory[228 << 10];

float __half2float(__half x) { return c10::Half(x.bits, c10::Half::from_bits()); }
__half __float2half(float x) { return {c10::Half(x).x}; }

namespace emulator {

int guards = 0, architecture = 90;

namespace {

constexpr int kMostThreads = 256, kWarp = 32, kStack = 64 << 10;
enum State { kReady, kInWarp, kAtBarrier, kDone };

struct Copy {
  void* to;
  int bytes, group;
  unsigned char data[16];
};

struct Fibre {
  void* resume[5];
  State state;
  int line, exchanges, groups;
  std::vector<Copy> copies;
} fibres[kMostThreads];

Offer offers[2][kMostThreads];
std::map<const void*, std::size_t> allowed_shared;
void* scheduler[5];
const std::function<void()>* body;
bool reversed;
int multiprocessors = 2;  // few, so that small inputs take a kernel's loops more than once
std::string dropped_file;
int dropped_line;

// swapcontext makes system calls; these built-ins save and restore three registers.
__attribute__((noinline)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) void swap(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void wait(State state) {
  fibres[threadIdx.x].state = state;
  swap(fibres[threadIdx.x].resume, scheduler);
}

void fibre_main() {
  for (;; (*body)()) wait(kDone);
}

__attribute__((noinline)) bool start_fibre() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = std::malloc(kStack), .ss_size = kStack};
  makecontext(&context, fibre_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
  return true;
}

bool start_fibres() {
  for (threadIdx.x = 0; threadIdx.x < kMostThreads; ++threadIdx.x) start_fibre();
  return true;
}

// Until each lane is done or at a block barrier.
void run_warp(int first) {
  for (int waiting = kWarp; waiting;) {
    waiting = 0;
    for (int lane = 0; lane < kWarp; ++lane) {
      threadIdx.x = first + (reversed ? kWarp - 1 - lane : lane);
      swap(scheduler, fibres[threadIdx.x].resume);
      waiting += fibres[threadIdx.x].state == kInWarp;
    }
    if (waiting % kWarp) fail("only part of a warp reached a warp operation");
  }
}

void run_block(int threads) {
  for (int t = 0; t < threads; ++t) fibres[t].exchanges = 0, fibres[t].copies.clear();
  do {
    for (int first = 0; first < threads; first += kWarp)
      run_warp(reversed ? threads - kWarp - first : first);
    for (int t = 1; t < threads; ++t)
      if (fibres[t].state != fibres[0].state ||
          (fibres[t].state == kAtBarrier && fibres[t].line != fibres[0].line))
        fail("only part of a block reached a barrier");
  } while (fibres[0].state == kAtBarrier);
}

}  // namespace

void fail(const char* what) {
  std::fprintf(stderr, "CUDA emulator: %s\n", what);
  std::abort();
}

int current_stream(int, void** stream) {
  *stream = &guards;
  return 0;
}

void check_stream(cudaStream_t stream) {
  if (static_cast<void*>(stream) != &guards) fail("work went to another stream than torch's");
  if (!guards) fail("work was queued without a device guard");
}

void block_barrier(const char* file, int line) {
  if (line == dropped_line && std::string_view(file).ends_with(dropped_file)) return;
  fibres[threadIdx.x].line = line;
  wait(kAtBarrier);
}

const Offer* exchange(const Offer& offer) {
  Offer* turn = offers[fibres[threadIdx.x].exchanges++ % 2];
  turn[threadIdx.x] = offer;
  wait(kInWarp);
  return turn + threadIdx.x / kWarp * kWarp;
}

void start_copy(void* to, const void* data, int bytes) {
  Fibre& own = fibres[threadIdx.x];
  std::memcpy(own.copies.emplace_back(Copy{to, bytes, own.groups}).data, data, bytes);
}

void commit_copies() { ++fibres[threadIdx.x].groups; }

void finish_copies(int pending) {
  Fibre& own = fibres[threadIdx.x];
  auto copy = own.copies.begin();
  for (; copy != own.copies.end() && copy->group < own.groups - pending; ++copy)
    std::memcpy(copy->to, copy->data, copy->bytes);
  own.copies.erase(own.copies.begin(), copy);
}

int attribute(cudaDeviceAttr which) {
  const int shared = (architecture < 80 ? 64 : 227) << 10;
  const int values[] = {multiprocessors, architecture / 10, architecture % 10, shared};
  return values[which];
}

cudaError_t allow_shared(const void* kernel, int bytes) {
  if (bytes > attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)) return cudaErrorInvalidConfiguration;
  allowed_shared[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t run(const cudaLaunchConfig_t& config, const void* kernel,
                const std::function<void()>& thread) {
  [[maybe_unused]] static const bool started = start_fibres();
  const std::size_t threads = config.blockDim.x, shared = config.dynamicSmemBytes;
  check_stream(config.stream);
  const std::size_t allowed = std::max<std::size_t>(48 << 10, allowed_shared[kernel]);
  if (!config.gridDim.x || threads % kWarp || threads > kMostThreads || shared > allowed)
    return cudaErrorInvalidConfiguration;
  __asan_poison_memory_region(lit_shift_shared_memory, sizeof lit_shift_shared_memory);
  __asan_unpoison_memory_region(lit_shift_shared_memory, shared);
  body = &thread, gridDim = config.gridDim;
  for (blockIdx.x = 0; blockIdx.x < config.gridDim.x; ++blockIdx.x, reversed = !reversed) {
    std::memset(lit_shift_shared_memory, 0xff, shared);
    run_block(threads);
  }
  return cudaSuccess;
}

// Kernels then take that architecture's paths, within its limits.
extern "C" void emulator_set_architecture(int wanted) { architecture = wanted, allowed_shared.clear(); }

// Returns the number before.
extern "C" int emulator_set_multiprocessors(int wanted) { return std::exchange(multiprocessors, wanted); }

// Plants a fault: the barrier on this line does nothing.
extern "C" void emulator_drop_barrier(const char* file, int line) {
  dropped_file = file, dropped_line = line;
}

}  // namespace emulator
