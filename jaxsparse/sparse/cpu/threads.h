// Helper threads that stay awake for a moment after a product.
//
// A small layer takes about 20 microseconds, which is less than waking a thread of XLA's pool.
// These helpers poll for the next product instead, and sleep once none has come for kAwake.
#pragma once

#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace jaxsparse {

// Polls until `done()`. Yielding now and then leaves the core to any thread that has work.
template <typename F>
void SpinUntil(F done) {
  for (unsigned turn = 1; !done(); ++turn) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
    if (turn % 64 == 0) std::this_thread::yield();
  }
}

class Helper {
 public:
  using Job = std::function<void(int)>;

  explicit Helper(int number) {
    std::thread thread([this, number] { Serve(number); });
    handle_ = thread.native_handle();
#if defined(__linux__)
    pthread_setname_np(handle_, "jaxsparse");
#endif
    thread.detach();
  }

  void Offer(const Job& job) {
    AvoidThisCore();
    job_ = &job;
    state_ = kOffered;
    if (asleep_) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_one();
    }
  }

  // Takes the job back if the helper has not started it, and else waits for its end.
  void Finish() {
    State offered = kOffered;
    if (!state_.compare_exchange_strong(offered, kIdle)) SpinUntil([&] { return state_ == kIdle; });
  }

 private:
  enum State { kIdle, kOffered, kWorking };
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kAwake{300};

  // When a program starts, the other cores are often busy for a moment. Linux would then queue the
  // helper behind its caller, and leave it there for milliseconds.
  void AvoidThisCore() {
#if defined(__linux__)
    const int core = sched_getcpu();
    cpu_set_t cores;
    if (core == avoided_ || core < 0 || sched_getaffinity(0, sizeof cores, &cores)) return;
    avoided_ = core;
    CPU_CLR(core, &cores);
    pthread_setaffinity_np(handle_, sizeof cores, &cores);  // Refused, harmlessly, if none is left.
#endif
  }

  [[noreturn]] void Serve(int number) {
    while (true) {
      const auto deadline = Clock::now() + kAwake;
      SpinUntil([&] { return state_ == kOffered || Clock::now() > deadline; });
      State offered = kOffered;
      if (state_.compare_exchange_strong(offered, kWorking)) {
        (*job_)(number);
        state_ = kIdle;
      } else if (Clock::now() > deadline) {
        // One wake-up is enough, even if its job is gone by then: the next one is likely near.
        std::unique_lock<std::mutex> lock(mutex_);
        asleep_ = true;
        if (state_ != kOffered) wake_.wait(lock);
        asleep_ = false;
      }
    }
  }

  alignas(64) std::atomic<State> state_{kIdle};
  std::atomic<bool> asleep_{false};
  const Job* job_ = nullptr;
  pthread_t handle_;
  [[maybe_unused]] int avoided_ = -1;
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Calls job(0) here, and offers job(1) to job(threads - 1) to helpers. Any of those may never be
// called, so job(0) must be able to do all the work. While one caller has the helpers, the others
// work alone: they occupy cores already.
inline void RunOnThreads(int threads, const Helper::Job& job) {
  // Never destroyed, since the helpers outlive main().
  static auto& owner = *new std::mutex;
  static auto& helpers = *new std::vector<std::unique_ptr<Helper>>;
  std::unique_lock<std::mutex> lock(owner, std::defer_lock);
  if (threads == 1 || !lock.try_lock()) return job(0);
  try {
    helpers.reserve(threads - 1);
    while (int(helpers.size()) < threads - 1) {
      helpers.push_back(std::make_unique<Helper>(int(helpers.size()) + 1));
    }
  } catch (const std::system_error&) {  // The system allows no more threads.
    threads = int(helpers.size()) + 1;
  }
  for (int i = 0; i < threads - 1; ++i) helpers[i]->Offer(job);
  job(0);
  for (int i = 0; i < threads - 1; ++i) helpers[i]->Finish();
}

}  // namespace jaxsparse
