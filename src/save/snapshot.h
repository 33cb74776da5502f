/* Letting the caller go before the disk is done. */
#pragma once

#include "save/state.h"

/* Copies or writes all sources but the deferred ones, and starts the rest. `copied` is as in the
 * options. After a failure the save's job has no other feeder. */
duct_status snapshot_and_start(struct save *save, duct_future **copied, duct_error *error);

/* The last feeder closes the job, which may end the save. */
void snapshot_stop_feeding(struct save *save);

/* Once all is written: fails if a deferred source had changed. */
duct_status snapshot_check_deferred(const struct save *save, duct_error *error);

/* Says that no source will be read again, unless that has been said. */
void snapshot_free_sources(struct save *save);
