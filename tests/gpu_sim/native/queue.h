// A process's GPU work. All streams share one queue, which a thread works through in order.
#pragma once
#include <functional>

namespace sim {

// For work that may block, so the caller never runs it.
void enqueue(std::function<void()> work);
// For quick work, which the caller runs if nothing is ahead of it.
void run_in_order(std::function<void()> work);
// Blocks until all that is queued has finished, and counts as a wait of the host.
void synchronize();

}  // namespace sim
