#include "hits.h"

#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/eventfd.h>

#include "companion.h"

enum { ATTRS_WORDS = ATTRS_BYTES / 8, PAGE_SHIFT = 12 };
static const double FEEDER_POLL_S = 20e-6, FEEDER_PATIENCE_S = 0.1;

struct event {
    uint32_t node, block, pid, uid, page, length;
    double time;
};

_Static_assert(sizeof(struct attrs) == ATTRS_BYTES, "`NODE_ATTRS` of columns.py");
_Static_assert(sizeof(struct profile) == PROFILE_BYTES, "`PROFILE` of columns.py");
_Static_assert(sizeof(struct event) == EVENT_BYTES, "`EVENT` of board.py");

struct string text_at(uint32_t place) {
    const uint8_t *length = (const uint8_t *)text + place;
    return (struct string){text + place + 2, (size_t)(length[0] | length[1] << 8)};
}

uint64_t size_of(uint32_t node) {
    return node_attrs[(size_t)node * ATTRS_WORDS + offsetof(struct attrs, size) / 8];
}

bool is_stored(uint32_t node) {
    bool whole = stored_bytes[node] >= size_of(node);
    return whole && node_stamp[node] && !(node_flags[node] & BARS_OPEN);
}

/* The kernel has yet to be told to forget the node's pages and attributes. */
static bool is_outdated(uint32_t node) {
    return node_asked[node] != node_sent[node];
}

bool is_readable(uint32_t node) {
    return !(node_flags[node] & BARS_READ) && !is_outdated(node);
}

static void leave_trail(struct event event) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* the loops share one lane */
    event.time = monotonic();
    take_lock(&lock);
    memcpy(trails + *trail_ends % TRAIL_EVENTS * EVENT_BYTES, &event, EVENT_BYTES);
    *trail_ends += 1;
    pthread_mutex_unlock(&lock);
    if (flags[TRAIL_UNWATCHED] && atomic_exchange(&flags[TRAIL_UNWATCHED], 0))
        eventfd_write((int)trail_bell, 1);
}

static uint32_t find_entry(uint32_t folder, struct string name) {
    uint32_t digest = XXH32(name.bytes, name.length, 0);
    uint32_t entry = name_heads[(digest + folder * GOLDEN) & *name_mask];
    for (int links = 0; entry && links < MOST_LINKS_FOLLOWED; links++, entry = name_links[entry]) {
        if (entry_hash[entry] != digest || entry_parent[entry] != folder)
            continue;
        struct string known = text_at(entry_name[entry]);
        if (known.length == name.length && !memcmp(known.bytes, name.bytes, name.length))
            return entry;
    }
    return 0;
}

static bool find_fresh(uint32_t entry, struct found *found) {
    double until = fresh_until[entry];
    uint32_t node = entry_node[entry];
    uint64_t words[ATTRS_WORDS];
    for (size_t word = 0; word < ATTRS_WORDS; word++)
        words[word] = node_attrs[(size_t)node * ATTRS_WORDS + word];
    found->valid_s = until - monotonic();
    if (found->valid_s <= 0 || !node || fresh_until[entry] != until)
        return false;
    if (node_flags[node] & BARS_LOOKUP)
        return false;
    memcpy(&found->attrs, words, ATTRS_BYTES);
    memcpy(&found->profile, profiles + (size_t)found->attrs.profile * PROFILE_BYTES, PROFILE_BYTES);
    found->node = node;
    found->was_known = atomic_exchange(&told_until[node], (float)until) != 0;
    return true;
}

bool hit_child(uint32_t parent, uint32_t entry, struct found *found) {
    bool inside = entry_parent[entry] == node_entry[parent];
    return inside && !(node_flags[parent] & RETIRED) && find_fresh(entry, found);
}

bool hit_lookup(uint32_t parent, struct string name, struct found *found) {
    return hit_child(parent, find_entry(node_entry[parent], name), found);
}

bool hit_getattr(uint32_t node, struct found *found) {
    return find_fresh(node_entry[node], found) && found->node == node;
}

static uint8_t fed_after_an_open(uint8_t before) {
    return (uint8_t)(before == FED ? FED_AND_OPENED : before > FED ? FED_EARLIER : 0);
}

static void wait_for_feeder(uint32_t node) {
    if (flags[FEEDING] != node)
        return;
    double deadline = monotonic() + FEEDER_PATIENCE_S;
    while (flags[FEEDING] == node && monotonic() < deadline)
        sleep_for(FEEDER_POLL_S);
}

static bool open_stored(uint32_t node) {
    server_opens[node] += 1; /* first: the keeper retires first and then looks at the count */
    if (!is_stored(node) || is_outdated(node)) {
        fed[node] = 0;
        server_opens[node] -= 1;
        return false;
    }
    uint8_t now_fed = fed[node] = fed_after_an_open(fed[node]);
    counters[now_fed == FED_AND_OPENED ? RAM_OPENS : SSD_OPENS] += 1;
    wait_for_feeder(node);
    return true;
}

bool hit_open(uint32_t node, uint32_t open_flags, uint32_t pid, uint32_t uid) {
    bool is_admitted = !(node_flags[node] & PRIVATE) || admitted[node] == (uint64_t)uid + 1;
    bool only_reads = (open_flags & (O_ACCMODE | O_TRUNC)) == O_RDONLY;
    bool is_hit = only_reads && is_admitted && open_stored(node);
    if ((open_flags & O_ACCMODE) != O_WRONLY)
        leave_trail((struct event){.node = node, .pid = pid, .uid = uid});
    return is_hit;
}

bool hit_release(uint32_t node) {
    server_opens[node] -= 1;
    return !(node_flags[node] & HELD);
}

void note_read(uint32_t node, uint64_t offset, uint32_t size, uint32_t pid, uint32_t uid) {
    if (size && size_of(node) > block_bytes)
        leave_trail((struct event){node, 0, pid, uid, (uint32_t)(offset >> PAGE_SHIFT), size, 0});
}

void count_read(uint32_t node, uint64_t offset, size_t length) {
    counters[SSD_BYTES] += (int64_t)length;
    uint8_t was_fed = fed[node];
    if (was_fed >= FED_AND_OPENED && offset < MOST_FED_BYTES / 2) {
        fed[node] = 0;
        flags[PAGES_DROPPED] = 1;
        if (was_fed == FED_AND_OPENED) {
            counters[FED_BUT_DROPPED] += 1;
            counters[RAM_OPENS] -= 1;
            counters[SSD_OPENS] += 1;
        }
    }
}

void note_block(uint32_t node, uint32_t row, uint32_t pid, uint32_t *last_block) {
    bool was_noted_at_open = row == node_data[node] && size_of(node) <= block_bytes;
    if (!was_noted_at_open && row != *last_block)
        leave_trail((struct event){.node = node, .block = *last_block = row, .pid = pid});
}
