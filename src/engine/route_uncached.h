/* Route `uncached`: O_DIRECT. An unaligned read is widened within its slot, and the copies then
 * start at the right byte, so nothing needs fixing afterwards. */
#pragma once

#include "engine/task.h"

/* Needs a file that takes O_DIRECT, and for a write, whole grains. */
enum task_state route_uncached(struct task *task);
