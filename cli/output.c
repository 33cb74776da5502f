#include "output.h"

#include <string.h>
#include <time.h>
#include <unistd.h>

struct amount_text human_bytes(double bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB"};
    size_t unit = 0;
    for (; bytes >= 1000 && unit + 1 < sizeof units / sizeof *units; unit++)
        bytes /= 1000;
    struct amount_text amount;
    snprintf(amount.text, sizeof amount.text, "%.*f %s", unit ? 2 : 0, bytes, units[unit]);
    return amount;
}

/* The length of the UTF-8 character at `at`. 0 for an invalid byte, which a terminal may take for a
 * control code. */
static size_t character_bytes(const unsigned char *at) {
    size_t length = *at < 0x80                 ? 1
                    : *at < 0xc2 || *at > 0xf4 ? 0
                    : *at < 0xe0               ? 2
                    : *at < 0xf0               ? 3
                                               : 4;
    for (size_t index = 1; index < length; index++)
        if ((at[index] & 0xc0) != 0x80)
            return 0;
    return length;
}

/* If the character at `*at` is one that a terminal obeys instead of showing, returns its code point
 * and moves `*at` to its last byte. Otherwise returns -1. Such characters are the control codes,
 * the line separators and the bidirectional controls. */
static int take_control(const unsigned char **at) {
    const unsigned char *bytes = *at;
    size_t length = character_bytes(bytes);
    int code = length == 1 ? *bytes : *bytes & 0x7f >> length;
    for (size_t index = 1; index < length; index++)
        code = code << 6 | (bytes[index] & 0x3f);
    bool is_control = code < 0x20 || (code >= 0x7f && code < 0xa0) || code == 0x61c ||
                      code == 0x200e || code == 0x200f || (code >= 0x2028 && code <= 0x202e) ||
                      (code >= 0x2066 && code <= 0x2069);
    if (!length || !is_control)
        return -1;
    *at += length - 1;
    return code;
}

static size_t print_escaped(FILE *out, const char *text, size_t most_columns) {
    size_t columns = 0;
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        if (columns >= most_columns)
            return columns + (size_t)fprintf(out, "...");
        size_t length = character_bytes(at);
        int code = length ? take_control(&at) : *at;
        if (code >= 0) {
            columns += (size_t)fprintf(out, code > 0xff ? "\\u%04x" : "\\x%02x", code);
            at++;
        } else {
            fwrite(at, 1, length, out);
            at += length;
            columns++;
        }
    }
    return columns;
}

size_t print_text(const char *text, size_t most_columns) {
    return print_escaped(stdout, text, most_columns);
}

void print_text_to(FILE *out, const char *text) {
    print_escaped(out, text, SIZE_MAX);
}

void print_json_string(const char *text) {
    putchar('"');
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        int code = *at == '"' || *at == '\\' ? *at : take_control(&at);
        if (code >= 0)
            printf("\\u%04x", code);
        else
            putchar(*at);
    }
    putchar('"');
}

void print_json(const char *json) {
    for (const unsigned char *at = (const unsigned char *)json; *at; at++) {
        int code = take_control(&at);
        if (code >= ' ')
            printf("\\u%04x", code);
        else
            putchar(code < 0 ? *at : ' '); /* white space between values */
    }
}

double seconds_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void draw_bar(uint64_t done, uint64_t total, double seconds) {
    static const char filled[] = "########################";
    const int width = sizeof filled - 1;
    double share = total ? (double)done / (double)total : 1;
    fprintf(stderr, "\r[%-*.*s] %3.0f%%  %s of %s  %s/s\033[K", width, (int)(share * width), filled,
            share * 100, human_bytes((double)done).text, human_bytes((double)total).text,
            human_bytes(done ? (double)done / seconds : 0).text);
}

duct_status wait_with_bar(duct_future *future, duct_error *error) {
    const double redraw_seconds = 0.05, start = seconds_now();
    if (isatty(STDERR_FILENO)) {
        do {
            uint64_t done, total;
            duct_future_progress(future, &done, &total);
            draw_bar(done, total, seconds_now() - start);
        } while (!duct_future_poll(future, redraw_seconds));
        fputs("\r\033[K", stderr);
    }
    return duct_future_wait(future, error);
}

duct_status fail_for(const char *path, duct_status status, const char *message, duct_error *error) {
    duct_error named = {.status = status};
    snprintf(named.message, sizeof named.message, "%.500s: %.500s", path, message);
    *error = named;
    return status;
}

void warn_of_omitted(const duct_checkpoint *checkpoint) {
    /* A healthy distributed checkpoint has a pickled object for every number in the state. */
    bool is_dcp = strcmp(duct_checkpoint_format(checkpoint), "dcp") == 0;
    size_t most = is_dcp ? 3 : SIZE_MAX, objects = 0, others = 0;
    const duct_node *node;
    for (size_t index = 0; (node = duct_checkpoint_node(checkpoint, index)); index++) {
        const duct_tensor *none;
        duct_error error;
        if (is_dcp && node->problem && strstr(node->problem, "pickled object"))
            objects++;
        else if (node->problem && others++ < most &&
                 duct_checkpoint_find(checkpoint, node->name, &none, &error))
            fprintf(stderr, "tensorduct: %s; it is left out\n", error.message);
    }
    if (others > most)
        fprintf(stderr, "tensorduct: entries left out besides these: %zu\n", others - most);
    if (objects)
        fprintf(stderr, "tensorduct: values that are not tensors are left out: %zu\n", objects);
}
