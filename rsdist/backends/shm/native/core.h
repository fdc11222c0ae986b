/* The native core: collectives among the members of a channel in shared memory.
 * Nothing declared here knows of Python or XLA. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

/* The most bytes that a member publishes in one step. */
#define SLOT ((size_t)1 << 20)

enum status { DONE, MISMATCH, ABORTED, OUTDATED };

struct span {
  char *data;
  size_t bytes;
};

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* sync.c */

/* In nanoseconds, as are all times. */
int64_t now(void);

/* A number in shared memory that only grows, and wraps around. It orders memory: what a thread
 * wrote before it advanced the counter is visible to one that has seen the new value. */
struct counter {
  _Atomic uint32_t value, sleepers;
  _Atomic int32_t cpu; /* One more than the CPU on which it was last advanced. */
};

struct waiter {
  bool oversubscribed; /* There are more members than cores, so spinning would delay them. */
  /* Called after each 50 ms of a wait for `member`, and on a signal. True ends the wait. */
  bool (*gives_up)(void *context, int member, bool first);
  void *context;
};

static inline bool has_reached(struct counter *counter, uint32_t target) {
  return (int32_t)(atomic_load(&counter->value) - target) >= 0;
}
void advance(struct counter *counter);
bool poll_for(struct counter *counter, uint32_t target, bool oversubscribed);
bool sleep_for(struct counter *counter, uint32_t target);
enum status wait_for(struct counter *counter, uint32_t target, const struct waiter *, int member);

/* copying.c */

/* What another process needs to read this one's memory. */
struct process {
  int64_t id;
  uint64_t nonce;
  const struct process *address;
};
/* Others can read for as long as `process` stays where it is. */
void identify(struct process *process);
/* Fills `to` from that process. False, with anything in `to`, if the system forbids it, the process
 * has ended, or its id means another one here. */
bool read_from(const struct process *, const char *from, struct span to);

/* Copies straight to main memory. */
void copy_past_caches(struct span to, const char *from);

/* From this size on, either of those may be quicker than plain copies through shared memory. That
 * depends on whether the cores share a cache, and on the size of the pages, so it is timed. */
#define WORTH_TRYING ((size_t)1 << 16)
enum { ORDERS = 12 };
struct trials {
  float cost[ORDERS][2]; /* For each order of size, a byte's time: plain, and the other way. */
  uint32_t count[ORDERS];
};
bool takes_other_way(const struct trials *, size_t bytes);
void learn(struct trials *, size_t bytes, bool was_other_way, uint64_t time);

/* kernels.c */

/* Combines `count` arrays of `bytes` bytes, in their order, into `out` and, unless it is NULL,
 * into `copy`. Either may be one of the arrays. */
typedef void kernel_function(char *out, char *copy, const char *const *parts, int count,
                             size_t bytes);
struct kernel {
  const char *name; /* The reduction and NumPy's name of the dtype, such as "sum float32". */
  bool costly;      /* It is limited by arithmetic and not by memory. */
  kernel_function *portable, *avx2;
};
extern const struct kernel kernels[];
extern const int kernel_count;
kernel_function *fastest(const struct kernel *kernel);

/* channel.c */

/* One member's access to a channel, for one thread at a time. */
struct endpoint;

/* A collective among `size` members of a channel, of which this one is `members[rank]`. */
struct call {
  struct endpoint *endpoint;
  const int *members;
  int size, rank;
  uint64_t fingerprint; /* Members whose fingerprints differ get MISMATCH, and write no result. */
  struct waiter waiter;
  uint64_t assumption; /* Likewise OUTDATED, if only these differ. */
};

/* A channel is this many bytes of shared memory, all zero at first. */
size_t channel_bytes(int members);
struct endpoint *open_endpoint(char *channel, int members, int member); /* Released by free(). */
bool has_arrived(const struct call *call, int rank);
/* Counts the posts and the completions of steps with other members, so it is odd within a step.
 * A collective that was given up in its first step resumes when it is called again. */
uint32_t progress(const struct call *call);

/* What a member has learnt from large moves. Its process has the id 0 once a read has failed. */
struct history {
  struct process process;
  struct trials exchanging, gathering, receiving, sending;
};
struct history *history(const struct call *call);

/* Sums over calls, which any thread may add to. */
struct tally {
  _Atomic uint64_t calls, bytes, waiting, moving;
};
/* How long the member has waited in the first steps of its calls, since this was last asked. */
uint64_t take_waiting(const struct call *call);
/* Adds a call that began at `start`. Of one that is not DONE, it adds only the time. */
void count_call(struct tally *, const struct call *, enum status, uint64_t start, size_t bytes);

/* A collective is `begin`, then steps, then `finish`. In a step a member fills its own slot, calls
 * `step`, and reads the others' slots. */
enum status begin(const struct call *call);
char *own_slot(const struct call *call);
enum status step(const struct call *call);
const char *slot_of(const struct call *call, int rank);
enum status finish(const struct call *call);

/* collectives.c */

/* Whether any of the `count` spans of `some` shares a byte with `other`. */
bool overlaps(const struct span *some, int count, struct span other);

/* One array of a reduction. `out` may be `in`, or NULL if this member wants no result. */
struct operand {
  const char *in;
  char *out;
  size_t end; /* The bytes of this operand and of those before it. */
};

enum status all_reduce(const struct call *, const struct kernel *, const struct operand *, int count);
/* Reduces every member's `pieces[rank]` into `out`, which overlaps none of them. */
enum status reduce_scatter(const struct call *, const struct kernel *, const struct span *pieces,
                           char *out);
/* In both moves `outs[r]` receives from rank r, and `longest` is the size of the largest message
 * of any member. An empty `outs[r]` ignores rank r. */
enum status all_gather(const struct call *, struct span source, const struct span *outs,
                       size_t longest);
enum status all_to_all(const struct call *, const struct span *pieces, const struct span *outs,
                       size_t longest);
