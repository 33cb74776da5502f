/* The running part of an engine: workers that serve the jobs in turn, a block at a time. */
#pragma once

#include "engine/job.h"

struct scheduler;

duct_status scheduler_create(const duct_engine_options *settings, struct scheduler **scheduler,
                             duct_error *error);

/* Waits for every job to end. */
void scheduler_destroy(struct scheduler *scheduler);

/* The job lives until it has been closed and has ended. */
duct_status scheduler_start_job(struct scheduler *scheduler, const struct job_options *options,
                                struct job **job, duct_error *error);

/* Takes the batch. */
void scheduler_add_batch(struct job *job, struct batch *batch);

void scheduler_close_job(struct job *job);

/* Runs work for an open job on a thread that may wait for the disk. */
void scheduler_run_blocking(const struct job *job, struct pool_work *work);

/* In one of the job's own steps: prepares a group, whose room then bounds the job's transfers and
 * whose failures fail the job. `clean_up` must close it. */
void scheduler_add_uploads(struct job *job, struct upload_group *group, job_step *clean_up);
