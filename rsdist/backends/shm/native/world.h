/* The channels of compiled steps, of which a process has one set. Python opens and watches them.
 * XLA's threads never call into Python: they report a stall, and wait to be told. */
#pragma once

#include <semaphore.h>

#include "core.h"

/* A collective that has waited for 50 ms, or whose members disagree. */
struct stall {
  uint64_t serial; /* Tells it from the stalls before it. It is 0 while there is none. */
  bool mismatch;
  struct span description;
  int *awaited; /* The members that have not come; on a mismatch, all of the group. */
  int awaited_count;
};

/* One device's use of one channel. */
struct port {
  sem_t vacant;
  struct endpoint *endpoint;
  bool oversubscribed;
  struct stall stall;
};

/* This process has the members from `first` on, `count` of them, in each of `channels`. */
bool open_world(char *memory, int channels, int members, int first, int count, bool oversubscribed);
/* Makes every running and later collective fail with this message. The first one stays. */
void fail_world(const char *message);
/* After `fail_world`: waits until no collective runs, after which the memory may be unmapped. */
void close_world(void);
/* The stall, if any, at one of the `channels * count` ports. The caller frees `awaited`, which
 * holds the description too. */
bool copy_stall(int port, struct stall *copy);

/* The world stays open from `enter_world` to `leave_world`. Returns the port of `members[rank]`,
 * or NULL if the world has failed or has no such members. */
struct port *enter_world(int channel, const int *members, int size, int rank);
void leave_world(void);
/* NULL until the world has failed. */
const char *world_failure(void);
/* `member` is the one that the call waits for. */
void report_stall(struct port *, const struct call *, struct span description, int member,
                  bool is_new, bool mismatch);
void clear_stall(struct port *);
