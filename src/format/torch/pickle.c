#include "format/torch/pickle.h"

#include "base/arithmetic.h"
#include "base/bytes.h"
#include "base/error.h"
#include "base/limits.h"

#include <stdlib.h>
#include <string.h>

enum { HIGHEST_PROTOCOL = 5 };

/* After a failure every step does nothing and returns None, so the opcodes need not check. */
struct machine {
    const char *start, *at, *end;
    struct arena *arena;
    size_t memory, most_memory;
    struct pickle_list stack, marks, memo;
    struct pickle *pickle;
    duct_status status;
    duct_error *error;
};

static const struct pickle_value none = {0};
/* A memo entry that was never set. */
static const struct pickle_value unset = {.kind = PICKLE_OTHER, .length = 1};

static void fail(struct machine *machine, const char *problem) {
    if (!machine->status)
        machine->status =
            FAIL(machine->error, DUCT_ERROR_FORMAT, "the pickle is damaged at byte %td: %s",
                 machine->at - machine->start, problem);
}

static void *allocate(struct machine *machine, size_t size) {
    if (machine->status)
        return NULL;
    if ((machine->memory += size) > machine->most_memory) {
        machine->status =
            FAIL(machine->error, DUCT_ERROR_LIMIT,
                 "the pickle's values take more than the limit of %zu bytes", machine->most_memory);
        return NULL;
    }
    void *memory = arena_allocate(machine->arena, size);
    if (!memory)
        machine->status = fail_memory(machine->error);
    return memory;
}

static bool reserve(struct machine *machine, struct pickle_list *list, size_t needed) {
    if (needed <= list->capacity)
        return !machine->status;
    size_t capacity = larger(needed, 2 * (size_t)list->capacity);
    if (capacity > UINT32_MAX)
        fail(machine, "a list is too long");
    struct pickle_value *values = allocate(machine, capacity * sizeof *values);
    if (!values)
        return false;
    if (list->count)
        memcpy(values, list->values, list->count * sizeof *values);
    list->values = values;
    list->capacity = (uint32_t)capacity;
    return true;
}

static void append(struct machine *machine, struct pickle_list *list, struct pickle_value value) {
    if (reserve(machine, list, (size_t)list->count + 1))
        list->values[list->count++] = value;
}

/* ---- The input ---- */

static const char *take(struct machine *machine, uint64_t length) {
    if (!machine->status && length > (uint64_t)(machine->end - machine->at)) {
        machine->pickle->needed_bytes =
            smaller(length, INT64_MAX) + (uint64_t)(machine->at - machine->start);
        fail(machine, "it ends too soon");
    }
    if (machine->status)
        return NULL;
    machine->at += length;
    return machine->at - length;
}

static uint64_t take_number(struct machine *machine, size_t width) {
    const char *bytes = take(machine, width);
    return bytes ? number_at(bytes, width) : 0;
}

static struct pickle_value take_text(struct machine *machine, uint64_t length) {
    const char *text = take(machine, length);
    return text ? (struct pickle_value){PICKLE_TEXT, (uint32_t)length, {.text = text}} : none;
}

static struct pickle_value take_line(struct machine *machine) {
    const char *newline = memchr(machine->at, '\n', (size_t)(machine->end - machine->at));
    struct pickle_value line =
        take_text(machine, newline ? (uint64_t)(newline - machine->at)
                                   : (uint64_t)(machine->end - machine->at) + 1);
    take(machine, 1);
    return line;
}

static struct pickle_value integer(int64_t value) {
    return (struct pickle_value){.kind = PICKLE_INTEGER, .integer = value};
}

static struct pickle_value take_signed(struct machine *machine, uint64_t width) {
    const char *bytes = take(machine, width);
    if (!bytes || width > sizeof(int64_t))
        return (struct pickle_value){.kind = PICKLE_OTHER};
    int64_t value = width && bytes[width - 1] & 0x80 ? -1 : 0;
    memcpy(&value, bytes, width);
    return integer(value);
}

static struct pickle_value take_float(struct machine *machine) {
    uint64_t bits = __builtin_bswap64(take_number(machine, sizeof bits));
    struct pickle_value value = {.kind = PICKLE_FLOAT};
    memcpy(&value.real, &bits, sizeof bits);
    return value;
}

/* Python 2 wrote some integers as text under any protocol. The line's end stops strtoll. */
static struct pickle_value take_decimal(struct machine *machine) {
    struct pickle_value line = take_line(machine);
    bool is_short = line.length && line.length < 19 && line.text[0] > ' ';
    return is_short ? integer(strtoll(line.text, NULL, 10))
                    : (struct pickle_value){.kind = PICKLE_OTHER};
}

/* ---- The stack ---- */

static void push(struct machine *machine, struct pickle_value value) {
    append(machine, &machine->stack, value);
}

static size_t above_mark(const struct machine *machine) {
    const struct pickle_list *marks = &machine->marks;
    return machine->stack.count -
           (marks->count ? (size_t)marks->values[marks->count - 1].integer : 0);
}

static bool has(struct machine *machine, size_t count) {
    if (above_mark(machine) < count)
        fail(machine, "its stack is too short");
    return !machine->status && machine->stack.values;
}

static struct pickle_value top(struct machine *machine) {
    return has(machine, 1) ? machine->stack.values[machine->stack.count - 1] : none;
}

static struct pickle_value pop(struct machine *machine) {
    return has(machine, 1) ? machine->stack.values[--machine->stack.count] : none;
}

/* Returns the number of values above the mark. */
static size_t pop_mark(struct machine *machine) {
    if (!machine->marks.count) {
        fail(machine, "a mark is missing");
        return 0;
    }
    size_t count = above_mark(machine);
    machine->marks.count--;
    return count;
}

static void move_to(struct machine *machine, struct pickle_list *list, size_t count) {
    if (!count || !has(machine, count) || !reserve(machine, list, list->count + count))
        return;
    machine->stack.count -= (uint32_t)count;
    memcpy(list->values + list->count, machine->stack.values + machine->stack.count,
           count * sizeof *list->values);
    list->count += (uint32_t)count;
}

/* Replaces the top `count` values by a container of them. */
static void collect(struct machine *machine, enum pickle_kind kind, size_t count) {
    if (kind == PICKLE_DICT && count % 2)
        fail(machine, "a key has no value");
    struct pickle_list *list = allocate(machine, sizeof *list);
    if (!list)
        return;
    *list = (struct pickle_list){0};
    move_to(machine, list, count);
    push(machine, (struct pickle_value){.kind = kind, .list = list});
}

/* Moves the top `count` values into the container below them. */
static void extend(struct machine *machine, enum pickle_kind kind, size_t count) {
    if (!has(machine, count + 1))
        return;
    struct pickle_value target = machine->stack.values[machine->stack.count - count - 1];
    if ((target.kind != kind && target.kind != PICKLE_OBJECT) || (kind == PICKLE_DICT && count % 2))
        fail(machine, "items do not fit their container");
    else if (target.kind == PICKLE_OBJECT && kind == PICKLE_DICT)
        move_to(machine, &target.object->pairs, count);
    else
        move_to(machine, target.list, count);
}

static void record_call(struct machine *machine) {
    struct pickle_value arguments = pop(machine), callable = pop(machine);
    struct pickle_object *object = allocate(machine, sizeof *object);
    if (!object)
        return;
    *object = (struct pickle_object){.callable = callable, .arguments = arguments};
    push(machine, (struct pickle_value){.kind = PICKLE_OBJECT, .object = object});
}

static void record_state(struct machine *machine) {
    struct pickle_value state = pop(machine), target = top(machine);
    if (target.kind == PICKLE_OBJECT)
        target.object->state = state;
}

static void record_persistent(struct machine *machine) {
    append(machine, &machine->pickle->persistents, top(machine));
    collect(machine, PICKLE_PERSISTENT, 1);
}

/* An instance of a Python 2 class: the class, then its arguments. */
static void record_instance(struct machine *machine) {
    size_t count = pop_mark(machine);
    collect(machine, PICKLE_SEQUENCE, count - (count > 0));
    record_call(machine);
}

static void remember(struct machine *machine, uint64_t index) {
    struct pickle_list *memo = &machine->memo;
    if (!reserve(machine, memo, index + 1) || !memo->values)
        return;
    while (memo->count <= index)
        memo->values[memo->count++] = unset;
    memo->values[index] = top(machine);
}

static void recall(struct machine *machine, uint64_t index) {
    struct pickle_value value = index < machine->memo.count ? machine->memo.values[index] : unset;
    if (value.kind == unset.kind && value.length == unset.length)
        fail(machine, "it refers to a value that it never made");
    push(machine, value);
}

/* ---- The opcodes, by pickletools' names. Each function says whether the opcode was its own. ----
 */

static bool run_scalar(struct machine *machine, uint64_t opcode) {
    struct pickle_value value = {.kind = PICKLE_OTHER};
    switch (opcode) {
    case 'N': /* NONE */
        value = none;
        break;
    case 0x88: /* NEWTRUE */
    case 0x89: /* NEWFALSE */
        value = (struct pickle_value){.kind = PICKLE_BOOL, .integer = opcode == 0x88};
        break;
    case 'K': /* BININT1 */
    case 'M': /* BININT2 */
        value = integer((int64_t)take_number(machine, opcode == 'K' ? 1 : 2));
        break;
    case 'J': /* BININT */
        value = take_signed(machine, 4);
        break;
    case 0x8a: /* LONG1 */
    case 0x8b: /* LONG4 */
        value = take_signed(machine, take_number(machine, opcode == 0x8a ? 1 : 4));
        break;
    case 'I': /* INT */
    case 'L': /* LONG */
        value = take_decimal(machine);
        break;
    case 'G': /* BINFLOAT */
        value = take_float(machine);
        break;
    case 'U':  /* SHORT_BINSTRING */
    case 'C':  /* SHORT_BINBYTES */
    case 0x8c: /* SHORT_BINUNICODE */
        value = take_text(machine, take_number(machine, 1));
        break;
    case 'T': /* BINSTRING */
    case 'B': /* BINBYTES */
    case 'X': /* BINUNICODE */
        value = take_text(machine, take_number(machine, 4));
        break;
    case 0x8d: /* BINUNICODE8 */
    case 0x8e: /* BINBYTES8 */
    case 0x96: /* BYTEARRAY8 */
        value = take_text(machine, take_number(machine, 8));
        break;
    case 0x82: /* EXT1 */
    case 0x83: /* EXT2 */
    case 0x84: /* EXT4 */
        take(machine, 1U << (opcode - 0x82));
        break;
    default:
        return false;
    }
    push(machine, value);
    return true;
}

static bool run_container(struct machine *machine, uint64_t opcode) {
    switch (opcode) {
    case ')':  /* EMPTY_TUPLE */
    case ']':  /* EMPTY_LIST */
    case 0x8f: /* EMPTY_SET */
        collect(machine, PICKLE_SEQUENCE, 0);
        return true;
    case 0x85: /* TUPLE1 */
    case 0x86: /* TUPLE2 */
    case 0x87: /* TUPLE3 */
        collect(machine, PICKLE_SEQUENCE, opcode - 0x84);
        return true;
    case 't':  /* TUPLE */
    case 'l':  /* LIST */
    case 0x91: /* FROZENSET */
        collect(machine, PICKLE_SEQUENCE, pop_mark(machine));
        return true;
    case '}': /* EMPTY_DICT */
    case 'd': /* DICT */
        collect(machine, PICKLE_DICT, opcode == 'd' ? pop_mark(machine) : 0);
        return true;
    case 'a':  /* APPEND */
    case 'e':  /* APPENDS */
    case 0x90: /* ADDITEMS */
        extend(machine, PICKLE_SEQUENCE, opcode == 'a' ? 1 : pop_mark(machine));
        return true;
    case 's': /* SETITEM */
    case 'u': /* SETITEMS */
        extend(machine, PICKLE_DICT, opcode == 's' ? 2 : pop_mark(machine));
        return true;
    default:
        return false;
    }
}

static bool run_object(struct machine *machine, uint64_t opcode) {
    switch (opcode) {
    case 'c': /* GLOBAL */
        push(machine, take_line(machine));
        push(machine, take_line(machine));
        collect(machine, PICKLE_GLOBAL, 2);
        return true;
    case 0x93: /* STACK_GLOBAL */
        collect(machine, PICKLE_GLOBAL, 2);
        return true;
    case 'R':  /* REDUCE */
    case 0x81: /* NEWOBJ */
        record_call(machine);
        return true;
    case 0x92: /* NEWOBJ_EX: arguments, then keywords */
        collect(machine, PICKLE_SEQUENCE, 2);
        record_call(machine);
        return true;
    case 'o': /* OBJ */
        record_instance(machine);
        return true;
    case 'b': /* BUILD */
        record_state(machine);
        return true;
    case 'Q': /* BINPERSID */
        record_persistent(machine);
        return true;
    default:
        return false;
    }
}

static bool run_bookkeeping(struct machine *machine, uint64_t opcode) {
    switch (opcode) {
    case 0x80: /* PROTO */
        if (take_number(machine, 1) > HIGHEST_PROTOCOL)
            fail(machine, "its protocol is above 5");
        return true;
    case 0x95: /* FRAME */
        take(machine, 8);
        return true;
    case '(': /* MARK */
        append(machine, &machine->marks, integer(machine->stack.count));
        return true;
    case '0': /* POP */
        if (above_mark(machine))
            pop(machine);
        else
            pop_mark(machine);
        return true;
    case '1': /* POP_MARK */
        machine->stack.count -= (uint32_t)pop_mark(machine);
        return true;
    case '2': /* DUP */
        push(machine, top(machine));
        return true;
    case 'q': /* BINPUT */
    case 'r': /* LONG_BINPUT */
        remember(machine, take_number(machine, opcode == 'q' ? 1 : 4));
        return true;
    case 0x94: /* MEMOIZE */
        remember(machine, machine->memo.count);
        return true;
    case 'h': /* BINGET */
    case 'j': /* LONG_BINGET */
        recall(machine, take_number(machine, opcode == 'h' ? 1 : 4));
        return true;
    default:
        return false;
    }
}

duct_status pickle_read(const char *bytes, size_t length, struct arena *arena,
                        struct pickle *pickle, duct_error *error) {
    return pickle_read_within(bytes, length, LIMIT_PICKLE_MEMORY, arena, pickle, error);
}

duct_status pickle_read_within(const char *bytes, size_t length, size_t most_memory,
                               struct arena *arena, struct pickle *pickle, duct_error *error) {
    *pickle = (struct pickle){0};
    struct machine machine = {.start = bytes,
                              .at = bytes,
                              .end = bytes + length,
                              .arena = arena,
                              .most_memory = most_memory,
                              .pickle = pickle,
                              .error = error};
    for (uint64_t opcode; (opcode = take_number(&machine, 1)) != '.' && !machine.status;)
        if (!run_bookkeeping(&machine, opcode) && !run_scalar(&machine, opcode) &&
            !run_container(&machine, opcode) && !run_object(&machine, opcode))
            fail(&machine, "an opcode that protocols 2 to 5 do not store");
    pickle->root = pop(&machine);
    pickle->length = (size_t)(machine.at - bytes);
    return machine.status;
}

bool pickle_text_is(struct pickle_value value, const char *text) {
    return value.kind == PICKLE_TEXT && value.length == strlen(text) &&
           memcmp(value.text, text, value.length) == 0;
}

struct pickle_value pickle_item(struct pickle_value sequence, size_t index) {
    bool exists = sequence.kind == PICKLE_SEQUENCE && index < sequence.list->count;
    return exists ? sequence.list->values[index] : none;
}

struct pickle_value pickle_lookup(struct pickle_value dict, const char *key) {
    for (size_t index = 0; dict.kind == PICKLE_DICT && index < dict.list->count; index += 2)
        if (pickle_text_is(dict.list->values[index], key))
            return dict.list->values[index + 1];
    return none;
}

struct pickle_value pickle_plain_tuple(struct pickle_value value) {
    return value.kind == PICKLE_OBJECT ? pickle_item(value.object->arguments, 0) : value;
}

struct pickle_value pickle_global_in(struct pickle_value value, const char *module) {
    if (value.kind != PICKLE_GLOBAL)
        return none;
    struct pickle_value found = value.list->values[0];
    if (found.kind == PICKLE_TEXT && found.length > strlen(module) &&
        found.text[strlen(module)] == '.')
        found.length = (uint32_t)strlen(module);
    return pickle_text_is(found, module) ? value.list->values[1] : none;
}
