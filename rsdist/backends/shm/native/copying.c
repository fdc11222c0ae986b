/* Other ways to copy much data between ranks, and the choice between them and the plain one.
 *
 * Nothing here changes who may read a process. A read works where the system already lets a user's
 * processes read each other. */
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>
#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "core.h"

/* The system shortens a read of 2 GiB or more. */
#define LONGEST_READ ((size_t)1 << 30)
/* The first calls try both ways, and later ones now and then the slower. A trial is two calls in a
 * row, since the first finds the data in the caches where the other way has left it. */
enum { TRIAL = 2, BETWEEN_TRIALS = 64 };

void identify(struct process *process) { *process = (struct process){getpid(), now(), process}; }

bool read_from(const struct process *process, const char *from, struct span to) {
  for (size_t at = 0; at < to.bytes; at += LONGEST_READ) {
    struct process found;
    size_t bytes = smaller(to.bytes - at, LONGEST_READ);
    struct iovec here[] = {{&found, sizeof found}, {to.data + at, bytes}};
    struct iovec there[] = {{(void *)process->address, sizeof found}, {(char *)from + at, bytes}};
    if (process_vm_readv(process->id, here, 2, there, 2, 0) != (ssize_t)(sizeof found + bytes) ||
        memcmp(&found, process, sizeof found))
      return false;
  }
  return true;
}

void copy_past_caches(struct span to, const char *from) {
  size_t at = 0;
#if defined(__x86_64__)
  if ((at = smaller(-(uintptr_t)to.data % 64, to.bytes))) memcpy(to.data, from, at);
  for (; at + 64 <= to.bytes; at += 64)
    for (size_t i = at; i < at + 64; i += 16)
      _mm_stream_si128((__m128i *)(to.data + i), _mm_loadu_si128((const __m128i *)(from + i)));
  _mm_sfence();
#endif
  if (at < to.bytes) memcpy(to.data + at, from + at, to.bytes - at);
}

static int order_of(size_t bytes) {
  return smaller(63 - __builtin_clzll(bytes / WORTH_TRYING), ORDERS - 1);
}

bool takes_other_way(const struct trials *trials, size_t bytes) {
  const float *cost = trials->cost[order_of(bytes)];
  uint32_t count = trials->count[order_of(bytes)];
  if (count < 2 * TRIAL) return count < TRIAL;
  return (cost[1] < cost[0]) == (count % BETWEEN_TRIALS >= TRIAL);
}

/* A cost rises slowly, since one slow call may only have lost its core. */
void learn(struct trials *trials, size_t bytes, bool was_other_way, uint64_t time) {
  float cost = (float)time / bytes, *known = &trials->cost[order_of(bytes)][was_other_way];
  *known = *known && cost > 1.1f * *known ? 1.1f * *known : cost;
  trials->count[order_of(bytes)]++;
}
