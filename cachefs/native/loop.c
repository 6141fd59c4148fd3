#include "loop.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "waiting.h"

static const double NO_SLOT_PAUSE_S = 0.001;

static char *request_in(size_t slot) {
    return slot_requests + slot * REQUEST_BYTES;
}

struct loop *open_loop(unsigned number, int fd) {
    struct loop *loop = calloc(1, sizeof *loop);
    if (!loop || !(loop->scratch = map_buffer(scratch_bytes()))) {
        free(loop);
        return NULL;
    }
    loop->number = number;
    loop->fd = fd;
    loop->intake = (struct fuse_in_header *)request_in(slot_count + number);
    return loop;
}

int run_loop(struct loop *loop) {
    for (;;) {
        loop->intake->len = 0; /* tells a successor that it has nothing to finish */
        if (loop->parked_count)
            finish_reads(loop);
        else
            await_turn(loop->number);
        ssize_t length = read(loop->fd, loop->intake, REQUEST_BYTES);
        if (length > 0)
            handle_request(loop, (size_t)length);
        else if (!length || errno == ENODEV || errno == ECONNABORTED)
            return 0;
        else if (errno == EAGAIN)
            await_work(loop->number, loop->parked_count > 0);
        else if (errno != ENOENT && errno != EINTR)
            return errno;
    }
}

static void send_parts(struct loop *loop, uint64_t unique, int error, struct iovec *parts,
                       int count, size_t length) {
    struct fuse_out_header header = {(uint32_t)(sizeof header + length), -error, unique};
    parts[0] = (struct iovec){&header, sizeof header};
    /* ENOENT: the request has been given up. */
    if (writev(loop->fd, parts, count) < 0 && errno != ENOENT && errno != ENODEV)
        counters[INTERNAL_ERRORS] += 1;
}

void reply(struct loop *loop, uint64_t unique, int error, const void *body, size_t length) {
    struct iovec parts[] = {{NULL, 0}, {(void *)body, length}};
    send_parts(loop, unique, error, parts, 2, length);
}

void reply_decoded(struct loop *loop, uint64_t unique) {
    send_parts(loop, unique, 0, loop->decoder.parts, loop->decoder.count, loop->decoder.length);
}

int fill_slot(struct loop *loop, uint32_t state) {
    uint32_t first = loop->number * SLOTS_PER_SERVER;
    for (uint32_t slot = first; slot < first + SLOTS_PER_SERVER; slot++) {
        if (slot_states[slot] != SLOT_FREE)
            continue;
        slot_states[slot] = (uint8_t)SLOT_FILLING;
        if (state == SLOT_QUEUED)
            last_filled[loop->number] = (uint16_t)slot;
        memcpy(request_in(slot), loop->intake, loop->intake->len);
        slot_attempts[slot] = 0;
        slot_states[slot] = (uint8_t)state;
        return (int)slot;
    }
    return -1;
}

static void ring_keeper(int slot) {
    uint16_t number = (uint16_t)slot;
    while (write((int)keeper_bell, &number, sizeof number) < 0 && errno == EINTR)
        continue;
}

void queue_slot(int slot) {
    slot_states[slot] = (uint8_t)SLOT_QUEUED;
    ring_keeper(slot);
}

void pass_on(struct loop *loop) {
    int slot;
    while ((slot = fill_slot(loop, SLOT_QUEUED)) < 0) { /* the other loops step in meanwhile */
        sleep_for(NO_SLOT_PAUSE_S);
        finish_reads(loop);
    }
    ring_keeper(slot);
}
