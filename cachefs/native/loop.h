/* A loop is one thread that answers the kernel, and never waits for the disk or for the keeper.
 *
 * It is the twin of `engines/direct/server.py`, and keeps its requests where that does: see
 * `engines/direct/slots.py`. A READ whose load is under way is parked in a slot as well, so that a
 * successor finds it.
 */
#pragma once

#include <linux/fuse.h>

#include "hits.h"
#include "loads.h"

enum { MOST_PARKED = 64 };

struct read {
    uint64_t unique, offset;
    uint32_t node, pid;
    int slot; /* if it is parked */
    int count;
    struct span spans[MOST_SPANS];
    struct load *loads[MOST_SPANS];
};

struct loop {
    unsigned number;
    int fd;
    struct fuse_in_header *intake;
    char *scratch;
    uint32_t last_block;
    int parked_count;
    struct read parked[MOST_PARKED];
    struct decoder decoder;
};

/* loop.c */
struct loop *open_loop(unsigned number, int fd);
/* Returns 0 after the unmount, or else an errno. */
int run_loop(struct loop *loop);
void reply(struct loop *loop, uint64_t unique, int error, const void *body, size_t length);
void reply_decoded(struct loop *loop, uint64_t unique);
/* Copies the intake to a slot, and leaves that in `state`. -1 if none is free. */
int fill_slot(struct loop *loop, uint32_t state);
void queue_slot(int slot);
/* Leaves the request in the intake to the keeper. */
void pass_on(struct loop *loop);

/* requests.c: answers the `length` bytes in the intake, or parks them, or passes them on. */
void handle_request(struct loop *loop, size_t length);

/* reads.c */
void guess_first_read(uint32_t node);
void handle_read(struct loop *loop, uint32_t node, uint64_t offset, uint32_t size);
/* Answers the parked reads whose loads have ended. */
void finish_reads(struct loop *loop);
