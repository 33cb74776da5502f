/* Saves the arrays that do not reach the chunk sink as runs in C order: those of a source in
 * chunks, and those whose new chunks are no runs. They go tile by tile, as a plan of steps.
 * Every function takes a save without such arrays too. */
#pragma once

#include "save/state.h"

/* Call once the tree is cut. Decides how each array goes, and makes the plan if any needs it. */
duct_status rechunk_plan(struct save *save, duct_error *error);

/* Lists the sources, and opens the scratch files. Runs in the job's first step, after the sink has
 * begun. */
duct_status rechunk_begin(struct save *save, duct_error *error);

/* Starts the plan, which must be the job's last; or drops it, before the job is abandoned. */
void rechunk_submit(struct save *save);
void rechunk_abandon(struct save *save);

void rechunk_free(struct save *save);
