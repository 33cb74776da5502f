/* An input is one file, or a folder of several, each after a line "\n#file NAME\n". */
#include "exercise.h"

#include <string.h>

static const char mark[] = "\n#file ";
enum { MARK_BYTES = sizeof mark - 1 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < MARK_BYTES || memcmp(data, mark, MARK_BYTES) != 0) {
        write_input("file", data, size);
        exercise("file");
        return 0;
    }
    for (const uint8_t *at = data, *end = data + size, *next; at < end; at = next) {
        at += MARK_BYTES;
        next = memmem(at, (size_t)(end - at), mark, MARK_BYTES);
        next = next ? next : end;
        const uint8_t *line_end = memchr(at, '\n', (size_t)(next - at));
        if (!line_end)
            continue;
        char name[100];
        snprintf(name, sizeof name, "%.*s", (int)(line_end - at), at);
        write_input(name, line_end + 1, (size_t)(next - line_end) - 1);
    }
    exercise("");
    return 0;
}
