// Runs a grid: each thread is a fiber, and blocks, warps and copies take turns in a seeded order.
#include <algorithm>
#include <csignal>
#include <cstring>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <utility>

#include "runtime/machine.hpp"

namespace foveate::emulator {

const Place* place = nullptr;
Running running{};

namespace {

using State = Thread::State;

constexpr u32 kSharedStart = 1024;  // the system keeps what lies below
constexpr int kRegisterFile = 65536;
constexpr unsigned kMostThreads = 1024;

const Launch* current_launch = nullptr;
Context scheduler = nullptr;
std::string thread_fault;

void suspend(State state, const char* what) {
  running.thread->state = state;
  running.thread->what = what;
  switch_context(&running.thread->context, scheduler);
}

void thread_main() {
  try {
    current_launch->entry(current_launch->params);
  } catch (const std::exception& error) {
    thread_fault = error.what();
  }
  --running.block->live_threads;
  suspend(State::kDone, "");
}

// While it lives, a thread's wild access ends the launch instead of the process.
class AccessTrap {
 public:
  AccessTrap() {
    struct sigaction action{};
    action.sa_sigaction = handle;
    action.sa_flags = SA_SIGINFO | SA_NODEFER;  // the handler never returns to unblock it
    sigaction(SIGSEGV, &action, &previous);
  }
  AccessTrap(const AccessTrap&) = delete;
  AccessTrap& operator=(const AccessTrap&) = delete;
  ~AccessTrap() { sigaction(SIGSEGV, &previous, nullptr); }

 private:
  static void handle(int /*signal*/, siginfo_t* info, void* /*context*/) {
    if (running.thread == nullptr) {
      sigaction(SIGSEGV, &previous, nullptr);  // the access repeats, and goes to that handler
      return;
    }
    thread_fault = concat("illegal access at ", info->si_addr, "; shared memory ends at ",
                          static_cast<void*>(running.block->shared.end()));
    suspend(State::kDone, "");
  }

  static inline struct sigaction previous{};
};

// Stacks are kept for later launches. Their ends are staggered, to spread them over the cache.
char* stack_end(std::size_t index) {
  constexpr std::size_t kStackBytes = 128U << 10U;
  static std::deque<GuardedMemory> stacks;
  while (stacks.size() <= index) stacks.emplace_back(kStackBytes);
  return stacks[index].end() - index % 61 * 64;
}

std::unique_ptr<Block> start_block(const Launch& launch, unsigned index, unsigned slot) {
  auto block = std::make_unique<Block>(round_up(launch.shared_bytes, kSharedStart));
  std::memset(block->shared.begin(), kPoison, block->shared.size());
  const auto threads = static_cast<int>(launch.threads);
  block->live_threads = threads;
  block->warps.resize(threads / kLanes);
  block->products_of_group.resize(ceil_div(threads / kLanes, kGroupWarps));
  for (unsigned i = 0; i < launch.threads; ++i) {
    Warp& warp = block->warps[i / kLanes];
    warp.index = static_cast<int>(i / kLanes);
    warp.registers = std::min(kRegisterFile / threads, 255) / 8 * 8;
    Thread& thread = warp.lanes[i % kLanes];
    thread.place = {{i}, {index}, {launch.threads}, {launch.blocks}};
    thread.context = new_context(stack_end(slot * launch.threads + i), thread_main);
  }
  return block;
}

void check_finished(const Block& block) {
  bool busy = std::ranges::any_of(block.in_flight, [](const Copy& copy) { return bool{*copy}; });
  for (const Warp& warp : block.warps) {
    busy |= !warp.products.empty();
    for (const Thread& thread : warp.lanes) {
      busy |= !thread.open_stores.empty();
      for (const auto& group : thread.committed_stores) busy |= !group.empty();
    }
  }
  require(!busy,
          "a block ended while a copy, a wgmma or its partner could still use its shared memory");
}

std::string describe_wait(const Block& block, const Thread& thread) {
  if (thread.state == State::kDone) return "done";
  if (thread.state == State::kMeeting) return concat("the rest of the warp, at ", thread.what);
  const auto* subject = static_cast<const char*>(thread.subject);
  const bool shared = subject >= block.shared.begin() && subject < block.shared.end();
  return concat(thread.what, " ", thread.value,
                shared ? concat(", at shared byte ", subject - block.shared.begin()) : "");
}

std::string describe_waits(const Block& block) {
  std::string text;
  for (const Warp& warp : block.warps) {
    text += concat("\n  block ", warp.lanes[0].place.block.x, ", warp ", warp.index);
    std::string last;
    for (int lane = 0; lane < kLanes; ++lane) {
      const std::string wait = describe_wait(block, warp.lanes[lane]);
      if (wait != last) text += lane == 0 ? ": " + wait : concat("; from lane ", lane, ": ", wait);
      last = wait;
    }
  }
  return text;
}

// Frees the lanes if all of them have come to a meeting.
void close_meeting(Warp& warp) {
  const char* name = warp.lanes[0].what;
  const auto present = [name](const Thread& thread) {
    return thread.state == State::kMeeting &&
           (thread.what == name || std::strcmp(thread.what, name) == 0);
  };
  if (!std::ranges::all_of(warp.lanes, present)) return;
  for (Thread& thread : warp.lanes) thread.state = State::kWaiting;
  ++warp.meetings;
  warp.meeting_unclaimed = true;
}

class Grid {
 public:
  explicit Grid(const Launch& launch)
      : launch_(launch),
        random_(launch.seed + 1),
        slots_(std::size_t{std::max(launch.resident_blocks / launch.blocks_a_cluster, 1U)} *
               launch.blocks_a_cluster),
        order_(slots_.size() * actors_in_block()) {
    std::iota(order_.begin(), order_.end(), 0);
    for (unsigned slot = 0; slot < slots_.size(); slot += launch.blocks_a_cluster) refill(slot);
  }

  // The first actor in the order that can move does so. The order changes only now and then, so
  // that some run as far ahead as their barriers allow while others starve.
  void run() {
    constexpr unsigned kMeanRun = 24;
    do {
      if (random_() % kMeanRun == 0) std::ranges::shuffle(order_, random_);
    } while (std::ranges::any_of(order_, [this](unsigned actor) { return step(actor); }));

    std::string waits;
    for (const auto& block : slots_) waits += block ? describe_waits(*block) : "";
    require(waits.empty(), "deadlock. The warps wait for:", waits);
  }

 private:
  // Its warps, then its copy engine.
  unsigned actors_in_block() const { return launch_.threads / kLanes + 1; }

  // A cluster's blocks start together, once all of the one before have ended.
  void refill(unsigned slot) {
    const unsigned first = slot - slot % launch_.blocks_a_cluster;
    const auto cluster = std::span(slots_).subspan(first, launch_.blocks_a_cluster);
    const auto lives = [](const auto& block) { return block && block->live_threads > 0; };
    if (std::ranges::any_of(cluster, lives)) return;
    for (unsigned rank = 0; rank < cluster.size(); ++rank) {
      cluster[rank] =
          started_ < launch_.blocks ? start_block(launch_, started_++, first + rank) : nullptr;
    }
    if (cluster.size() == 2 && cluster[0]) {
      cluster[0]->partner = cluster[1].get();
      cluster[1]->partner = cluster[0].get();
    }
  }

  bool step(unsigned actor) {
    const unsigned slot = actor / actors_in_block();
    const unsigned member = actor % actors_in_block();
    Block* block = slots_[slot].get();
    if (block == nullptr) return false;
    running.block = block;
    if (member == block->warps.size()) return land_a_copy(*block);
    if (!advance(block->warps[member])) return false;
    if (block->live_threads == 0) {
      check_finished(*block);
      refill(slot);
    }
    return true;
  }

  bool land_a_copy(Block& block) {
    if (block.in_flight.empty()) return false;
    std::swap(block.in_flight[random_() % block.in_flight.size()], block.in_flight.back());
    land(block.in_flight.back());
    block.in_flight.pop_back();
    return true;
  }

  // Lanes that can move do so together, as in a converged warp, each up to its next wait.
  bool advance(Warp& warp) {
    std::array<Thread*, kLanes> movers;
    int count = 0;
    for (Thread& thread : warp.lanes) {
      if (thread.state != State::kWaiting) continue;
      if (thread.ready == nullptr || thread.ready(thread.subject, thread.value)) {
        movers[count++] = &thread;
      }
    }
    if (count == 0) return false;
    if (random_() % 2 == 0) std::reverse(movers.begin(), movers.begin() + count);
    running.warp = &warp;
    for (int i = 0; i < count; ++i) resume(*movers[i]);
    close_meeting(warp);
    return true;
  }

  static void resume(Thread& thread) {
    thread.ready = nullptr;
    running.thread = &thread;
    place = &thread.place;
    switch_context(&scheduler, thread.context);
    running.thread = nullptr;
    require(thread_fault.empty(), "block ", place->block.x, ", thread ", place->thread.x, ": ",
            thread_fault);
  }

  const Launch& launch_;
  std::minstd_rand random_;
  std::vector<std::unique_ptr<Block>> slots_;
  std::vector<unsigned> order_;
  unsigned started_ = 0;
};

}  // namespace

void run(const Launch& launch) {
  require(launch.blocks > 0, "the grid is empty");
  require(launch.threads > 0 && launch.threads <= kMostThreads && launch.threads % kLanes == 0,
          "a block has ", launch.threads, " threads");
  require(launch.blocks_a_cluster <= 2, "only clusters of two blocks are emulated");
  require(launch.blocks % launch.blocks_a_cluster == 0, "the grid ends in half a cluster");
  current_launch = &launch;
  thread_fault.clear();
  const AccessTrap trap;
  Grid(launch).run();
}

void fault(const char* what) { throw std::runtime_error(what); }

void wait_until(const char* what, Ready ready, const void* subject, u64 value) {
  Thread& thread = *running.thread;
  thread.ready = ready;
  thread.subject = subject;
  thread.value = value;
  suspend(State::kWaiting, what);
}

const void* meet(const char* name, const void* mine, int bytes) {
  char* table = running.warp->tables[running.warp->meetings % 2].data();
  if (bytes > 0) std::memcpy(table + std::size_t{place->thread.x} % kLanes * bytes, mine, bytes);
  suspend(State::kMeeting, name);
  return table;
}

bool acts_for_warp() { return std::exchange(running.warp->meeting_unclaimed, false); }

void set_registers(int count, bool grow) {
  const int more = count - running.warp->registers;
  require(count >= 24 && count <= 256 && count % 8 == 0 && (grow ? more >= 0 : more <= 0),
          "setmaxnreg can't ", grow ? "grow" : "shrink", " from ", count - more, " to ", count);
  meet("setmaxnreg");
  if (acts_for_warp()) {
    int& pool = running.block->free_registers;
    const Ready enough = [](const void* free, u64 wanted) {
      return std::cmp_greater_equal(*static_cast<const int*>(free), wanted);
    };
    if (grow) wait_until("free registers:", enough, &pool, more);
    pool -= more;
    running.warp->registers = count;
  }
  meet("setmaxnreg");
}

void* dynamic_shared() { return running.block->shared.begin(); }

u32 shared_address(const void* pointer) {
  const i64 offset = static_cast<const char*>(pointer) - running.block->shared.begin();
  require(offset >= 0 && offset < current_launch->shared_bytes, "byte ", offset,
          " is outside the block's ", current_launch->shared_bytes, " of shared memory");
  return kSharedStart + static_cast<u32>(offset);
}

char* shared_memory(u32 address, u32 bytes, u32 alignment) {
  const i64 offset = i64{address} - kSharedStart;
  require(offset >= 0 && offset + bytes <= current_launch->shared_bytes, bytes, " bytes at ",
          offset, " are outside the block's ", current_launch->shared_bytes, " of shared memory");
  require((address & (alignment - 1)) == 0, "shared byte ", offset, " isn't aligned to ",
          alignment);
  return running.block->shared.begin() + offset;
}

}  // namespace foveate::emulator
