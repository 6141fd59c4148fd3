/* Parses the kernel's requests, and encodes the answers to those that are hits.
 *
 * Each `on_` function returns false to leave its request to the keeper, as it does with whatever
 * is too short or makes no sense.
 */
#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "loop.h"
#include "waiting.h"

enum { NS = 1000000000 };
static const double LONGEST_VALID_S = 1e9;
static const uint64_t END_COOKIE = INT64_MAX; /* as in `abi.py` */

struct request {
    struct loop *loop;
    const struct fuse_in_header *header;
    uint32_t node;
    const char *body;
    size_t length; /* of the body */
};

/* The body, if it is long enough for that type. */
#define BODY(request, type) ((request)->length >= sizeof(type) ? (const type *)(request)->body : 0)

static bool answer(const struct request *request, const void *body, size_t length) {
    reply(request->loop, request->header->unique, 0, body, length);
    return true;
}

static bool refuse(const struct request *request, int error) {
    reply(request->loop, request->header->unique, error, NULL, 0);
    return true;
}

static bool is_from_feeder(const struct request *request) {
    return request->header->pid == pids[FEEDER_LANE];
}

/* The keeper's handles are never 0. */
static bool has_own_handle(const struct request *request) {
    const uint64_t *handle = BODY(request, uint64_t);
    return handle && !*handle;
}

static uint32_t nanoseconds(int64_t ns) {
    return (uint32_t)((ns % NS + NS) % NS); /* also before 1970 */
}

static uint64_t seconds(int64_t ns) {
    return (uint64_t)(ns / NS - (ns % NS < 0));
}

static struct fuse_entry_out describe(const struct found *found) {
    const struct attrs *attrs = &found->attrs;
    int64_t valid_ns = (int64_t)(LEAST(found->valid_s, LONGEST_VALID_S) * NS);
    return (struct fuse_entry_out){
        .nodeid = found->node,
        .generation = *turnovers ? node_generation[found->node] : 0,
        .entry_valid = seconds(valid_ns),
        .entry_valid_nsec = nanoseconds(valid_ns),
        .attr_valid = seconds(valid_ns),
        .attr_valid_nsec = nanoseconds(valid_ns),
        .attr.ino = attrs->ino,
        .attr.size = attrs->size,
        .attr.blocks = attrs->size / 512 + found->profile.more_blocks,
        .attr.atime = seconds(attrs->atime_ns),
        .attr.atimensec = nanoseconds(attrs->atime_ns),
        .attr.mtime = seconds(attrs->mtime_ns),
        .attr.mtimensec = nanoseconds(attrs->mtime_ns),
        .attr.ctime = seconds(attrs->ctime_ns),
        .attr.ctimensec = nanoseconds(attrs->ctime_ns),
        .attr.mode = attrs->mode,
        .attr.nlink = found->profile.nlink,
        .attr.uid = found->profile.uid,
        .attr.gid = found->profile.gid,
        .attr.rdev = found->profile.rdev,
        .attr.blksize = PREFERRED_IO_BYTES,
    };
}

static bool on_lookup(const struct request *request) {
    struct found found;
    if (!request->length ||
        !hit_lookup(request->node, (struct string){request->body, request->length - 1}, &found))
        return false;
    struct fuse_entry_out out = describe(&found);
    if (!found.was_known && !is_from_feeder(request))
        guess_first_read(found.node);
    return answer(request, &out, sizeof out);
}

static bool on_getattr(const struct request *request) {
    struct found found;
    if (!hit_getattr(request->node, &found))
        return false;
    struct fuse_entry_out entry = describe(&found);
    struct fuse_attr_out out = {entry.attr_valid, entry.attr_valid_nsec, 0, entry.attr};
    return answer(request, &out, sizeof out);
}

static bool on_open(const struct request *request) {
    const struct fuse_open_in *in = BODY(request, struct fuse_open_in);
    if (!in)
        return false;
    if ((in->flags & O_ACCMODE) != O_WRONLY)
        note_open(request->header->pid);
    if (!hit_open(request->node, in->flags, request->header->pid, request->header->uid))
        return false;
    if (!fed[request->node])
        guess_first_read(request->node);
    struct fuse_open_out out = {.open_flags = OPENED_FLAGS};
    return answer(request, &out, sizeof out);
}

static bool on_read(const struct request *request) {
    const struct fuse_read_in *in = BODY(request, struct fuse_read_in);
    if (!in)
        return false;
    note_read(request->node, in->offset, in->size, request->header->pid, request->header->uid);
    handle_read(request->loop, request->node, in->offset, in->size);
    return true;
}

static bool on_ioctl(const struct request *request) {
    const struct fuse_ioctl_in *in = BODY(request, struct fuse_ioctl_in);
    return in && !(in->flags & FUSE_IOCTL_DIR) && refuse(request, ENOTTY);
}

static bool on_readlink(const struct request *request) {
    struct string target = text_at(node_data[request->node]);
    return answer(request, target.bytes, target.length);
}

static bool on_getxattr(const struct request *request) {
    static const char CAPABILITY[] = "security.capability";
    size_t name = sizeof(struct fuse_getxattr_in);
    bool before_a_write = writers[request->node] && request->length == name + sizeof CAPABILITY &&
                          !memcmp(request->body + name, CAPABILITY, sizeof CAPABILITY);
    return (node_flags[request->node] & NO_XATTRS || before_a_write) && refuse(request, ENODATA);
}

/* No request's number recurs, so it can name the open folder. A handle's two lowest bits are its
 * access mode, and the feeder's handle is 0. */
static bool on_opendir(const struct request *request) {
    uint64_t number = is_from_feeder(request) ? 0 : request->header->unique;
    struct fuse_open_out opened = {.fh = number << 2 & INT64_MAX};
    return answer(request, &opened, sizeof opened);
}

static bool on_readdir(const struct request *request) {
    const struct fuse_read_in *in = BODY(request, struct fuse_read_in);
    return in && in->offset == END_COOKIE && answer(request, NULL, 0);
}

/* The feeder's: describes the entries that it has named. See `engines/direct/priming.py`. */
static bool on_readdirplus(const struct request *request) {
    const struct fuse_read_in *in = BODY(request, struct fuse_read_in);
    if (!in || in->fh)
        return on_readdir(request);
    char *out = request->loop->decoder.expanded;
    size_t length = 0, room = LEAST(in->size, sizeof request->loop->decoder.expanded);
    uint32_t count = priming[0];
    for (uint32_t place = 1; place <= LEAST(count, PRIMED_AT_ONCE + 1); place++) {
        uint32_t entry = priming[place];
        struct found found;
        if (entry >= rows || !hit_child(request->node, entry, &found))
            continue;
        struct string name = text_at(entry_name[entry]);
        size_t bytes = FUSE_NAME_OFFSET_DIRENTPLUS + name.length;
        if (length + bytes + 8 > room) {
            priming[0] = place - 1;
            break;
        }
        struct fuse_entry_out described = describe(&found);
        struct fuse_dirent named = {found.attrs.ino, place, (uint32_t)name.length, 0};
        memset(out + length, 0, FUSE_DIRENT_ALIGN(bytes));
        memcpy(out + length, &described, sizeof described);
        memcpy(out + length + sizeof described, &named, FUSE_NAME_OFFSET);
        memcpy(out + length + FUSE_NAME_OFFSET_DIRENTPLUS, name.bytes, name.length);
        length += FUSE_DIRENT_ALIGN(bytes);
    }
    return answer(request, out, length);
}

static bool on_batch_forget(const struct request *request) {
    const size_t step = sizeof(struct fuse_forget_one);
    for (size_t at = sizeof(struct fuse_batch_forget_in); at + step <= request->length;
         at += step) {
        uint64_t node = ((const struct fuse_forget_one *)(request->body + at))->nodeid;
        if (node < rows)
            told_until[node] = 0;
    }
    return true;
}

static bool dispatch(const struct request *request) {
    switch (request->header->opcode) {
    case FUSE_LOOKUP:
        return on_lookup(request);
    case FUSE_GETATTR:
        return on_getattr(request);
    case FUSE_OPEN:
        return on_open(request);
    case FUSE_READ:
        return on_read(request);
    case FUSE_IOCTL:
        return on_ioctl(request);
    case FUSE_RELEASE:
        return has_own_handle(request) && hit_release(request->node) && answer(request, NULL, 0);
    case FUSE_FLUSH:
    case FUSE_RELEASEDIR:
        return has_own_handle(request) && answer(request, NULL, 0);
    case FUSE_OPENDIR:
        return on_opendir(request);
    case FUSE_READDIR:
        return on_readdir(request);
    case FUSE_READDIRPLUS:
        return on_readdirplus(request);
    case FUSE_READLINK:
        return on_readlink(request);
    case FUSE_GETXATTR:
        return on_getxattr(request);
    case FUSE_FORGET:
        told_until[request->node] = 0;
        return true;
    case FUSE_BATCH_FORGET:
        return on_batch_forget(request);
    case FUSE_DESTROY:
        return answer(request, NULL, 0);
    default:
        return false;
    }
}

void handle_request(struct loop *loop, size_t length) {
    const struct fuse_in_header *header = loop->intake;
    if (length < sizeof *header || length != header->len) {
        counters[INTERNAL_ERRORS] += 1;
        return;
    }
    struct request request = {
        loop, header, (uint32_t)header->nodeid, (const char *)(header + 1), length - sizeof *header,
    };
    note_request(loop->number, header->pid);
    if (header->nodeid >= rows || !dispatch(&request))
        pass_on(loop);
}
