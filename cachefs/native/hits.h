/* The rules of a hit: the twin of `hits/hits.py`, which gives the reasons. For any thread. */
#pragma once

#include "shared.h"

/* A chain may run in a circle for as long as a keeper that died changing it is not back. */
enum { MOST_LINKS_FOLLOWED = 1 << 16 };

struct attrs {
    uint64_t ino, size;
    int64_t atime_ns, mtime_ns, ctime_ns;
    uint32_t mode, profile;
};

struct profile {
    uint64_t more_blocks; /* than `size / 512` */
    uint32_t nlink, uid, gid, rdev;
};

struct found {
    uint32_t node;
    struct attrs attrs;
    struct profile profile;
    double valid_s;
    bool was_known; /* to the kernel, which may then have its pages */
};

struct string {
    const char *bytes;
    size_t length;
};

struct string text_at(uint32_t place);
uint64_t size_of(uint32_t node);
bool is_stored(uint32_t node);
bool is_readable(uint32_t node);

/* Each returns false if only the keeper can answer. */
bool hit_lookup(uint32_t parent, struct string name, struct found *found);
bool hit_child(uint32_t parent, uint32_t entry, struct found *found);
bool hit_getattr(uint32_t node, struct found *found);
bool hit_open(uint32_t node, uint32_t open_flags, uint32_t pid, uint32_t uid);
bool hit_release(uint32_t node);

/* A reader asks for these bytes, whoever will answer. */
void note_read(uint32_t node, uint64_t offset, uint32_t size, uint32_t pid, uint32_t uid);

/* A reader is about to be given `length` bytes. */
void count_read(uint32_t node, uint64_t offset, size_t length);

/* And some of them are this block's. `last_block` is the calling thread's own. */
void note_block(uint32_t node, uint32_t row, uint32_t pid, uint32_t *last_block);
