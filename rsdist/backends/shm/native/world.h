/* The channels of compiled steps, of which a process has one set. Python opens and watches them.
 * XLA's threads never call into Python: they report a stall, and wait to be told. */
#pragma once

#include <semaphore.h>

#include "core.h"

enum stall_state { WAITING, DISAGREEING, ON_GLOO };

/* A collective that has waited for 50 ms, or whose members disagree, or that Gloo has taken over. */
struct stall {
  uint64_t serial; /* Tells it from the stalls before it. It is 0 while there is none. */
  enum stall_state state;
  int abandoned;
  struct span description;
  int *awaited; /* The job's devices that have not come; unless WAITING, all of the group. */
  int awaited_count;
};

/* The calls of all devices, by the kinds of plan.h. */
enum { TALLY_KINDS = 16 };
extern struct tally compiled_tallies[TALLY_KINDS];

/* One device's use of one channel. */
struct port {
  sem_t vacant;
  struct endpoint *endpoint;
  bool oversubscribed;
  _Atomic int64_t mesh, unfinished; /* Of the latest programs that had a START. */
  struct stall stall;
};

/* Among the job's devices, counted machine by machine. */
struct range {
  int first, count;
};

/* `sockets` is as for `open_network`, and has an element for each of `devices`. */
bool open_world(char *memory, int channels, const int *sockets, int devices, struct range machine,
                struct range process, bool oversubscribed);
/* Makes every running and later collective fail with this message. The first one stays. */
void fail_world(const char *message);
/* After `fail_world`: waits until no collective runs, after which the memory may be unmapped. */
void close_world(void);
/* The stall, if any, at one of the `channels * count` ports. The caller frees `awaited`, which
 * holds the description too. */
bool copy_stall(int port, struct stall *copy);

/* The world stays open from `enter_world` to `leave_world`. Returns the port of `members[rank]`,
 * or NULL if the world has failed or has no such members. Those of a call in shared memory are
 * renumbered, to count from `first_on_machine`. */
struct port *enter_world(int channel, int *members, int size, int rank, bool in_shared_memory);
void leave_world(void);
int first_on_machine(void);
/* NULL until the world has failed. */
const char *world_failure(void);
/* Keeps a copy, since a program that fails on Gloo never clears its stall, and may be freed. */
void report_stall(struct port *, const struct stall *, bool is_new);
void clear_stall(struct port *);
