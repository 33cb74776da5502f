#pragma once

#include "engine/task.h"

/* Takes what lists select out of a range in the slot, to host memory. */
void listed_range_deliver(const struct task *task);
