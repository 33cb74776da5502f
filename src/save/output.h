/* The steps that make a save's output and put it in place. They may wait for the storage. */
#pragma once

#include "save/state.h"

struct save_output {
    /* Gives each of the save's files its target. Runs before the first write. */
    duct_status (*begin)(struct save *save, duct_error *error);
    /* Completes the files, once the tensors are written. */
    duct_status (*finish)(struct save *save, duct_error *error);
    /* Replaces the old checkpoint. */
    duct_status (*publish)(struct save *save, duct_error *error);
    /* After uploads_start, whatever the outcome: removes what a failed save has made. Or NULL. */
    void (*clean_up)(struct save *save);
};

/* One file or a set of shards; and a Zarr folder. Then the same in a bucket. */
extern const struct save_output files_output, folder_output;
extern const struct save_output bucket_files_output, bucket_folder_output;
