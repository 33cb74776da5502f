#include "update/order.h"

#include "base/error.h"
#include "base/monitor.h"

#include <math.h>

/* More than one, so that a write that waits for its stream or its server holds no others up. */
enum { SENIOR_TURNS = 4 };

atomic_uint_fast64_t order_held_bytes;

/* Under the process lock. The oldest comes first. */
static struct turn *turns;
static unsigned generation;

static bool conflict(const struct turn *first, const struct turn *second) {
    if (first->location != second->location)
        return false;
    if (first->kind != TURN_WRITE || second->kind != TURN_WRITE)
        return first->kind == second->kind || first->kind == TURN_RESIZE ||
               second->kind == TURN_RESIZE;
    for (uint32_t axis = 0; first->rank == second->rank && axis < first->rank; axis++)
        if (first->last[axis] < second->first[axis] || second->last[axis] < first->first[axis])
            return false;
    return true;
}

static bool is_being_resized(uint64_t location) {
    for (const struct turn *turn = turns; turn; turn = turn->next)
        if (turn->kind == TURN_RESIZE && turn->location == location)
            return true;
    return false;
}

static void note_seniors(void) {
    struct turn *turn = turns;
    for (unsigned count = 0; turn && count < SENIOR_TURNS; count++, turn = turn->next)
        turn->is_senior = true;
}

static void append(struct turn *turn) {
    struct turn **end = &turns;
    for (turn->earlier = 0; *end; end = &(*end)->next)
        turn->earlier += conflict(*end, turn);
    turn->next = NULL;
    *end = turn;
    note_seniors();
}

static void withdraw(struct turn *turn) {
    struct turn **place = &turns;
    while (*place != turn)
        place = &(*place)->next;
    *place = turn->next;
    for (struct turn *later = turn->next; later; later = later->next)
        later->earlier -= conflict(turn, later);
    note_seniors();
    process_wake();
}

duct_status turn_enter(struct turn *turn, duct_error *error) {
    bool may_go_on = true;
    process_lock();
    if (generation != process_generation()) { /* the parent's changes never end here */
        generation = process_generation();
        turns = NULL;
        order_held_bytes = 0;
    }
    while (may_go_on && turn->kind == TURN_WRITE && is_being_resized(turn->location))
        may_go_on = process_wait(INFINITY);
    append(turn);
    while (may_go_on && turn->kind != TURN_WRITE && turn->earlier)
        may_go_on = process_wait(INFINITY);
    if (!may_go_on)
        withdraw(turn);
    process_unlock();
    return may_go_on ? DUCT_OK : FAIL(error, DUCT_ERROR_CANCELLED, "the change was cancelled");
}

void turn_leave(struct turn *turn) {
    process_lock();
    withdraw(turn);
    process_unlock();
}
