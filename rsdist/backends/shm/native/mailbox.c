#include "mailbox.h"

#include <stdlib.h>
#include <string.h>

/* The bytes of an envelope: a round size for the contents, and room for a label. */
enum { SMALL = (1 << 16) + 4096, LARGE = (1 << 21) + 4096, SMALL_ENVELOPES = 12 };

/* The start of a rank's region, which its envelopes follow. */
struct box {
  _Alignas(128) struct counter events;
  _Alignas(128) _Atomic bool has_withdrawn;
  struct process process;
  _Alignas(128) _Atomic bool wants_wakeups;
  struct ring {
    _Alignas(128) struct counter posted;
    uint8_t numbers[ENVELOPES];
  } rings[];
};

struct mailbox {
  char *memory;
  int ranks, rank;
  uint32_t events_seen;
  struct use {
    uint32_t count;
    int receiver;
    bool is_other_way;
    struct trials *trials;
  } uses[ENVELOPES];
  struct process process;
  struct trials staying, bypassing;
  struct peer {
    uint32_t posted, taken, answered;
    bool cannot_read;
  } peers[];
};

static size_t start_of(int ranks, int number) {
  int small = smaller(number, SMALL_ENVELOPES);
  size_t head = sizeof(struct box) + ranks * sizeof(struct ring);
  return head + small * SMALL + (size_t)(number - small) * LARGE;
}

size_t mailboxes_bytes(int ranks) { return ranks * start_of(ranks, ENVELOPES); }

static struct box *box(const struct mailbox *mailbox, int rank) {
  return (struct box *)(mailbox->memory + rank * start_of(mailbox->ranks, ENVELOPES));
}

struct mailbox *open_mailbox(char *memory, int ranks, int rank) {
  struct mailbox *mailbox = calloc(1, sizeof *mailbox + ranks * sizeof(struct peer));
  if (!mailbox) return NULL;
  mailbox->memory = memory, mailbox->ranks = ranks, mailbox->rank = rank;
  identify(&mailbox->process);
  box(mailbox, rank)->process = mailbox->process;
  return mailbox;
}

struct envelope *envelope(const struct mailbox *mailbox, int sender, int number) {
  return (struct envelope *)((char *)box(mailbox, sender) + start_of(mailbox->ranks, number));
}

struct span label_of(struct envelope *sent) {
  return (struct span){sent->body + (sent->address ? 0 : sent->bytes), sent->label_bytes};
}

static int unused_envelope(unsigned in_use, size_t bytes) {
  for (int number = 0; number < ENVELOPES; number++) {
    size_t room = (number < SMALL_ENVELOPES ? SMALL : LARGE) - sizeof(struct envelope);
    if (!(in_use >> number & 1) && bytes <= room) return number;
  }
  return -1;
}

int put(struct mailbox *mailbox, unsigned in_use, int dst, uint64_t key, struct span label,
        struct span contents, bool blocks) {
  int number = unused_envelope(in_use, contents.bytes + label.bytes);
  bool can_stay = !mailbox->peers[dst].cannot_read;
  bool is_timed = number >= 0 && contents.bytes >= WORTH_TRYING;
  struct trials *trials = blocks && can_stay ? &mailbox->staying : &mailbox->bypassing;
  bool is_other_way = is_timed && takes_other_way(trials, contents.bytes);
  bool stays = can_stay && (number < 0 || (blocks && is_other_way));
  if (stays) number = unused_envelope(in_use, label.bytes);
  if (number < 0) return -1;
  struct envelope *own = envelope(mailbox, mailbox->rank, number);
  own->answer = UNANSWERED, own->key = key, own->bytes = contents.bytes;
  own->address = stays ? contents.data : NULL, own->label_bytes = label.bytes;
  uint64_t start = is_timed ? now() : 0;
  struct span body = {own->body, stays ? 0 : contents.bytes};
  if (is_other_way) copy_past_caches(body, contents.data);
  else if (body.bytes) memcpy(body.data, contents.data, body.bytes);
  own->copying = is_timed ? 1 + now() - start : 0;
  memcpy(label_of(own).data, label.data, label.bytes);
  struct use *use = &mailbox->uses[number];
  *use = (struct use){use->count + 1, dst, is_other_way, trials};
  struct ring *ring = &box(mailbox, dst)->rings[mailbox->rank];
  ring->numbers[mailbox->peers[dst].posted++ % ENVELOPES] = number;
  advance(&ring->posted), advance(&box(mailbox, dst)->events);
  return number;
}

static bool has_come(struct awaited awaited) {
  return has_reached(awaited.counter, awaited.target);
}

struct awaited next_answer(const struct mailbox *mailbox, int number) {
  struct envelope *own = envelope(mailbox, mailbox->rank, number);
  return (struct awaited){&own->answered, mailbox->uses[number].count};
}

enum answer answer_to(struct mailbox *mailbox, int number) {
  if (!has_come(next_answer(mailbox, number))) return UNANSWERED;
  struct envelope *own = envelope(mailbox, mailbox->rank, number);
  struct use use = mailbox->uses[number];
  if (own->answer == UNREADABLE) mailbox->peers[use.receiver].cannot_read = true;
  if (own->answer == RECEIVED && own->copying) {
    learn(use.trials, own->bytes, use.is_other_way, own->copying);
    own->copying = 0;
  }
  return own->answer;
}

void withdraw(struct mailbox *mailbox) { box(mailbox, mailbox->rank)->has_withdrawn = true; }

bool has_withdrawn(const struct mailbox *mailbox, int src) {
  return box(mailbox, src)->has_withdrawn;
}

struct awaited next_message(const struct mailbox *mailbox, int src) {
  struct ring *ring = &box(mailbox, mailbox->rank)->rings[src];
  return (struct awaited){&ring->posted, mailbox->peers[src].taken + 1};
}

int peek(const struct mailbox *mailbox, int src) {
  if (!has_come(next_message(mailbox, src))) return -1;
  return box(mailbox, mailbox->rank)->rings[src].numbers[mailbox->peers[src].taken % ENVELOPES];
}

void take(struct mailbox *mailbox, int src) { mailbox->peers[src].taken++; }

bool is_settled(const struct mailbox *mailbox, int src) {
  return mailbox->peers[src].answered == mailbox->peers[src].taken;
}

bool copy_contents(const struct mailbox *mailbox, int src, int number, char *out) {
  struct envelope *theirs = envelope(mailbox, src, number);
  struct box *sender = box(mailbox, src);
  uint64_t start = theirs->copying ? now() : 0;
  bool copied = true, expected = false;
  /* A sender withdraws before it changes the contents, so that is asked again after the read. The
   * exchange, which changes nothing, orders the two. */
  if (theirs->address)
    copied = !sender->has_withdrawn &&
             read_from(&sender->process, theirs->address, (struct span){out, theirs->bytes}) &&
             atomic_compare_exchange_strong(&sender->has_withdrawn, &expected, false);
  else if (theirs->bytes) memcpy(out, theirs->body, theirs->bytes);
  if (theirs->copying) theirs->copying += now() - start;
  return copied;
}

void give_answer(struct mailbox *mailbox, int src, int number, enum answer answer) {
  struct envelope *theirs = envelope(mailbox, src, number);
  theirs->answer = answer;
  mailbox->peers[src].answered++;
  advance(&theirs->answered), advance(&box(mailbox, src)->events);
}

struct awaited next_event(const struct mailbox *mailbox) {
  return (struct awaited){&box(mailbox, mailbox->rank)->events, mailbox->events_seen + 1};
}

void note_events(struct mailbox *mailbox) {
  mailbox->events_seen = box(mailbox, mailbox->rank)->events.value;
}

void wake(struct mailbox *mailbox) { advance(&box(mailbox, mailbox->rank)->events); }

_Atomic bool *wants_wakeups(const struct mailbox *mailbox, int rank) {
  return &box(mailbox, rank)->wants_wakeups;
}
