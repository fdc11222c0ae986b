/* What Python sets up and watches for the collectives of compiled steps. There is one such world
 * in a process. XLA's threads never call into Python: they report, and wait to be told. */
#pragma once

#include "core.h"

/* A collective that has waited for 50 ms, or whose members disagree. */
struct stall {
  uint64_t serial; /* Tells it from the stalls before it. */
  bool mismatch;
  const char *description;
  size_t description_bytes;
  int *awaited; /* The members that have not come; on a mismatch, all of the group. */
  int awaited_count;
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
