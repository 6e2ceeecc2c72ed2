// Spreading tasks over a pool that we share with others and cannot wait on.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

namespace la_jax {

// The caller works too and waits only for tasks that have begun, so a busy pool cannot block it.
// A helper that starts late finds nothing left, and touches only the shared counters.
template <class Pool>
void run_on(const void* opaque, int64_t count, void (*task)(void*, int64_t), void* context) {
  Pool& pool = *static_cast<Pool*>(const_cast<void*>(opaque));
  struct Progress {
    std::atomic<int64_t> next{0}, done{0};
  };
  auto progress = std::make_shared<Progress>();
  auto work = [=] {
    for (int64_t i; (i = progress->next++) < count; progress->done++) task(context, i);
  };
  for (int64_t helper = std::min<int64_t>(pool.num_threads(), count); helper > 1; helper--) {
    pool.Schedule(decltype(work)(work));
  }
  work();
  while (progress->done < count) std::this_thread::yield();
}

}  // namespace la_jax
