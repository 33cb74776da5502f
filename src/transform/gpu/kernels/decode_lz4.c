/* A thread block decodes an LZ4 block, a window of its input at a time.
 *
 * Every byte of the window is read as if it were a token, which gives the token after it. The real
 * tokens are those that the first leads to, and doubling the jumps finds them. The chain stops at a
 * sequence that leaves the window or is very long. That one is read from global memory. */
#include "transform/gpu/kernels/decoding.h"
#include "transform/gpu/kernels/tiles.h"

enum {
    WINDOW_BYTES = 4096,
    WINDOW_SHARE = WINDOW_BYTES / TILE_THREADS,
    WINDOW_SEQUENCES = WINDOW_BYTES / 3 + 1,
    MOST_LENGTH_BYTES = 32, /* that one thread reads */
    SCAN_GROUPS = TILE_THREADS / 32,
    /* One number sums sequences and, above these bits, their lengths. A byte adds at most 255. */
    SCAN_COUNT_BITS = 11,
    /* liblz4 demands that the last match starts and ends this far before the end. */
    LAST_MATCH_START = 12,
    LAST_MATCH_END = 5,
};

struct token_search {
    quad bytes[WINDOW_BYTES / GPU_GRAIN];
    bool is_token[WINDOW_BYTES];
    union {
        uint16_t jumps[2][WINDOW_BYTES]; /* where the chain stops, a token jumps to itself */
        struct {
            uint32_t of_threads[SCAN_GROUPS][32 + 1]; /* padded against bank conflicts */
            uint32_t of_groups[SCAN_GROUPS], before_groups[SCAN_GROUPS + 1];
        } sums;
    };
};

struct lz4_memory {
    struct tile_sequence sequences[WINDOW_SEQUENCES];
    union {
        struct token_search search;
        struct tile_cells cells;
    };
    struct tile_index index;
    uint32_t taken;
    uint32_t run_end; /* inverted, so that the largest is the first */
    bool is_damaged;
};

/* Input positions count from the grain that the stream starts in. */
struct lz4_stream {
    const unsigned char *input;
    uint32_t at, input_end;
    uint32_t start, position, end; /* of the output */
};

struct lz4_sequence {
    uint32_t literal_count, literals_end, match_length, next;
};

/* A length of 15 goes on in further bytes, up to one that is not 255. If there are too many, `at`
 * becomes `end`. */
DEVICE uint32_t read_short_length(const unsigned char *bytes, uint32_t *at, uint32_t end,
                                  uint32_t length) {
    if (length < 15)
        return length;
    for (uint32_t limit = lesser_of(*at + MOST_LENGTH_BYTES, end); *at < limit;) {
        uint32_t byte = bytes[(*at)++];
        length += byte;
        if (byte < 255)
            return length;
    }
    *at = end;
    return length;
}

/* Only valid if `next` is less than `end`. */
DEVICE struct lz4_sequence read_short_sequence(const unsigned char *bytes, uint32_t at,
                                               uint32_t end) {
    struct lz4_sequence sequence;
    uint32_t token = bytes[at++];
    sequence.literal_count = read_short_length(bytes, &at, end, token / 16);
    sequence.literals_end = at + sequence.literal_count;
    sequence.next = sequence.literals_end + 2;
    sequence.match_length = 4 + read_short_length(bytes, &sequence.next, end, token % 16);
    return sequence;
}

DEVICE void double_jumps(struct token_search *search, uint32_t side, uint32_t *own,
                         uint32_t thread) {
    bool is_token[WINDOW_SHARE];
    uint32_t further[WINDOW_SHARE];
    UNROLLED
    for (uint32_t each = 0; each < WINDOW_SHARE; each++) {
        is_token[each] = ((volatile bool *)search->is_token)[each * TILE_THREADS + thread];
        further[each] = search->jumps[side][own[each]];
    }
    /* A mark that is seen in the step that sets it only finds more real tokens. */
    UNROLLED
    for (uint32_t each = 0; each < WINDOW_SHARE; each++) {
        if (is_token[each])
            ((volatile bool *)search->is_token)[own[each]] = true;
        own[each] = further[each];
        search->jumps[!side][each * TILE_THREADS + thread] = (uint16_t)further[each];
    }
}

/* Marks the chain from `first`, but for its last token, which it returns. */
DEVICE uint32_t mark_tokens(struct token_search *search, uint32_t first, uint32_t end) {
    uint32_t PER_THREAD(own, TILE_THREADS)[WINDOW_SHARE];
    const unsigned char *bytes = (const unsigned char *)search->bytes;
    EACH_THREAD(thread) {
        UNROLLED
        for (uint32_t each = 0; each < WINDOW_SHARE; each++) {
            uint32_t at = each * TILE_THREADS + thread;
            uint32_t next = at < end ? read_short_sequence(bytes, at, end).next : end;
            OWN(own, thread)[each] = next < end ? next : at;
            search->jumps[0][at] = (uint16_t)OWN(own, thread)[each];
            search->is_token[at] = at == first;
        }
    }
    BARRIER();
    /* Before round N, the first 2^N tokens are marked, and `reached` is the next. */
    for (uint32_t side = 0;; side = !side) {
        uint32_t reached = search->jumps[side][first];
        if (search->jumps[side][reached] == reached) {
            BARRIER();
            return reached;
        }
        EACH_THREAD(thread) {
            double_jumps(search, side, OWN(own, thread), thread);
        }
        BARRIER();
    }
}

/* Turns each thread's number into the sum of those before it in its group. Returns the total. */
DEVICE uint32_t scan_sums(struct token_search *search) {
    EACH_THREAD(thread) {
        if (thread >= SCAN_GROUPS)
            continue;
        uint32_t sum = 0;
        UNROLLED
        for (uint32_t lane = 0; lane < 32; lane++) {
            uint32_t own = search->sums.of_threads[thread][lane];
            search->sums.of_threads[thread][lane] = sum;
            sum += own;
        }
        search->sums.of_groups[thread] = sum;
    }
    BARRIER();
    EACH_THREAD(thread) {
        if (thread > SCAN_GROUPS)
            continue;
        uint32_t sum = 0;
        UNROLLED
        for (uint32_t group = 0; group < SCAN_GROUPS; group++)
            sum += group < thread ? search->sums.of_groups[group] : 0;
        search->sums.before_groups[thread] = sum;
    }
    BARRIER();
    return search->sums.before_groups[SCAN_GROUPS];
}

DEVICE bool is_valid_match(const struct lz4_stream *stream, uint32_t start, uint32_t length,
                           uint32_t offset) {
    return offset - 1 < start - stream->start && start + LAST_MATCH_START <= stream->end &&
           start + length + LAST_MATCH_END <= stream->end;
}

/* Goes through the tokens in the thread's part of the window, and adds them to `sum`. With
 * `should_list`, `sum` must start as that of all earlier tokens. */
DEVICE uint32_t visit_tokens(const struct lz4_stream *stream, struct lz4_memory *memory,
                             uint32_t last, uint32_t thread, uint32_t sum, bool should_list) {
    const unsigned char *bytes = (const unsigned char *)memory->search.bytes;
    uint32_t tokens = 0, first = thread * WINDOW_SHARE;
    UNROLLED
    for (uint32_t each = 0; each < WINDOW_SHARE; each++)
        tokens |= (uint32_t)(memory->search.is_token[first + each] & (first + each < last)) << each;
    for (; tokens; tokens &= tokens - 1) {
        struct lz4_sequence sequence =
            read_short_sequence(bytes, first + highest_bit(tokens & -tokens), WINDOW_BYTES);
        if (should_list) {
            uint32_t start = stream->position + (sum >> SCAN_COUNT_BITS) + sequence.literal_count;
            uint32_t offset = little_endian(bytes + sequence.literals_end, 2);
            if (!is_valid_match(stream, start, sequence.match_length, offset))
                memory->is_damaged = true;
            put_sequence(&memory->sequences[low_bits(sum, SCAN_COUNT_BITS)], start,
                         start + sequence.match_length,
                         stream->at / GPU_GRAIN * GPU_GRAIN + sequence.literals_end, offset);
        }
        sum += (sequence.literal_count + sequence.match_length) << SCAN_COUNT_BITS | 1;
    }
    return sum;
}

/* Lists the sequences before the chain's last token, moves past them, and returns their number. */
DEVICE uint32_t parse_window(struct lz4_stream *stream, struct lz4_memory *memory) {
    struct token_search *search = &memory->search;
    uint32_t base = stream->at / GPU_GRAIN * GPU_GRAIN;
    uint32_t end = lesser_of(stream->input_end - base, WINDOW_BYTES);
    const quad *grains = IN_GLOBAL(const quad, stream->input + base);
    EACH_THREAD(thread) {
        if (thread * GPU_GRAIN < end)
            put_grain(&search->bytes[thread], grain_at(grains + thread));
        else if (thread < 2 * WINDOW_BYTES / GPU_GRAIN &&
                 base + thread * GPU_GRAIN < stream->input_end)
            prefetch_global(grains + thread);
    }
    BARRIER();
    uint32_t last = mark_tokens(search, stream->at - base, end);
    EACH_THREAD(thread) {
        search->sums.of_threads[thread / 32][thread % 32] =
            visit_tokens(stream, memory, last, thread, 0, false);
    }
    BARRIER();
    uint32_t total = scan_sums(search);
    EACH_THREAD(thread) {
        uint32_t before = search->sums.before_groups[thread / 32] +
                          search->sums.of_threads[thread / 32][thread % 32];
        visit_tokens(stream, memory, last, thread, before, true);
    }
    stream->at = base + last;
    stream->position += total >> SCAN_COUNT_BITS;
    return low_bits(total, SCAN_COUNT_BITS);
}

/* Returns the position of the first byte from `at` on that is not 255, or the input's end. */
DEVICE uint32_t find_run_end(const struct lz4_stream *stream, uint32_t *run_end) {
    if (stream->at == stream->input_end || stream->input[stream->at] < 255)
        return stream->at;
    uint32_t found = 0;
    for (uint32_t first = stream->at; !found; first += TILE_THREADS) {
        EACH_THREAD(thread) {
            if (!thread)
                *run_end = 0;
        }
        BARRIER();
        EACH_THREAD(thread) {
            uint32_t at = first + thread;
            if (at == stream->input_end || (at < stream->input_end && stream->input[at] < 255))
                atomic_max(run_end, ~at);
        }
        BARRIER();
        found = *run_end;
        BARRIER();
    }
    return ~found;
}

/* Gives more than any chunk has if the length is damaged. */
DEVICE uint32_t read_long_length(struct lz4_stream *stream, uint32_t length, uint32_t *run_end) {
    if (length < 15)
        return length;
    uint32_t last = find_run_end(stream, run_end), run = last - stream->at;
    if (last == stream->input_end || run > GPU_MOST_CHUNK_BYTES / 255)
        return 2 * GPU_MOST_CHUNK_BYTES;
    stream->at = last + 1;
    return length + 255 * run + stream->input[last];
}

/* Lists one sequence of any length, and moves past it. The last has only literals. */
DEVICE bool parse_any_sequence(struct lz4_stream *stream, struct tile_sequence *to,
                               uint32_t *run_end) {
    uint32_t token = stream->input[stream->at++];
    uint32_t literal_count = read_long_length(stream, token / 16, run_end);
    uint32_t literals_end = stream->at + literal_count, start = stream->position + literal_count;
    uint32_t length = 0, offset = 0;
    if (literals_end == stream->input_end && start == stream->end) {
        stream->at = literals_end;
    } else {
        if (literals_end + 2 >= stream->input_end)
            return false;
        offset = little_endian(stream->input + literals_end, 2);
        stream->at = literals_end + 2;
        length = 4 + read_long_length(stream, token % 16, run_end);
        if (stream->at == stream->input_end || !is_valid_match(stream, start, length, offset))
            return false;
    }
    stream->position = start + length;
    EACH_THREAD(thread) {
        if (!thread)
            put_sequence(to, start, start + length, literals_end, offset);
    }
    return true;
}

DEVICE bool decode_lz4_stream(const struct coded_stream *coded, unsigned char *output,
                              struct lz4_memory *memory) {
    uint32_t skipped = (uint32_t)((uintptr_t)coded->stored % GPU_GRAIN);
    struct lz4_stream stream = {IN_GLOBAL(const unsigned char, coded->stored - skipped),
                                skipped,
                                skipped + coded->stored_bytes,
                                coded->start,
                                coded->start,
                                coded->end};
    struct tile_batch batch = {
        memory->sequences, &memory->index, memory->cells.cells, stream.input, output, 0, 0,
        stream.start};
    while (stream.at < stream.input_end) {
        uint32_t count = parse_window(&stream, memory);
        if (!parse_any_sequence(&stream, &memory->sequences[count], &memory->run_end))
            return false;
        BARRIER();
        if (memory->is_damaged)
            return false;
        batch.count = count + 1;
        batch.current = 0;
        execute_batch(&batch, 0);
    }
    return true;
}

KERNEL(TILE_THREADS, TILE_BLOCKS) decode_lz4(struct gpu_work work) {
    SHARED struct lz4_memory memory;
    if (!*counter_of(&work, HAS_LZ4))
        return;
    const struct coded_stream *stream;
    while ((stream = take_stream(&work, LZ4_STREAM, NEXT_LZ4_STREAM, &memory.taken))) {
        EACH_THREAD(thread) {
            clear_rows(&memory.index, thread);
            if (!thread)
                memory.is_damaged = false;
        }
        bool is_sound = decode_lz4_stream(stream, work.chunks[stream->chunk].decoded, &memory);
        EACH_THREAD(thread) {
            if (!thread && !is_sound)
                refuse_chunk(&work, stream->chunk);
        }
    }
}
