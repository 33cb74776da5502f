/* The Zarr folder that a save replaces. Its arrays go; any other files in it stay. */
#pragma once

#include "save/state.h"

enum old_folder {
    OLD_NONE,
    OLD_LINK,
    OLD_EMPTY,
    OLD_ZARR,
    OLD_ZARR_WITH_FILES,
};

/* Refuses what the save must not replace. With `keeps_files`, it gives the new folder hard links to
 * the other files. */
duct_status old_folder_examine(const struct save *save, bool keeps_files, enum old_folder *old,
                               duct_error *error);

/* Removes the arrays and groups where they lie. A root that still holds other files stays marked as
 * unfinished, and with `marks_all` so does any such node within. */
duct_status old_folder_clear(const struct save *save, bool marks_all, duct_error *error);

/* For an old store that is open, and not local: refuses to lose arrays with dimension names. */
duct_status old_folder_check_dataset(const struct save *save, const struct catalog *old,
                                     duct_error *error);
