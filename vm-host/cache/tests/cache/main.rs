//! The cache against a real store, real FUSE and real fault servers.

#![allow(clippy::unwrap_used, reason = "in a test, a panic is the report")]

mod eager;
mod fixture;
mod lazy;

use std::{fs::File, process::ExitCode, time::Duration};

use libtest_mimic::{Arguments, Trial};

/// It only ends hangs.
const DEADLINE: Duration = Duration::from_secs(300);

macro_rules! trials {
    ($module:ident: $($case:ident,)*) => {
        [$(Trial::test(concat!(stringify!($module), "::", stringify!($case)), || {
            let runtime = tokio::runtime::Runtime::new()?;
            let outcome = runtime.block_on(async { tokio::time::timeout(DEADLINE, $module::$case()).await });
            runtime.shutdown_background();
            Ok(outcome?)
        }),)*]
    };
}

fn main() -> ExitCode {
    lamina_cache::run_if_helper();
    let eager = trials! { eager:
        a_blob_becomes_one_read_only_file,
        a_blob_is_taken_as_it_is_written_if_it_fits,
        of_many_callers_one_fetches,
        a_failed_fetch_leaves_no_file,
        a_blob_of_the_wrong_size_is_fetched_again,
        chunks_are_copied_from_other_blobs_of_the_scope_alone,
    };
    let lazy = trials! { lazy:
        a_read_fetches_only_what_it_needs,
        sandboxes_share_one_inode,
        auto_is_lazy_for_large_blobs_alone,
        the_rest_arrives_and_then_the_plain_file_is_used,
        served_pages_leave_the_backing_file,
        a_partial_blob_outlasts_its_server,
        after_a_power_cut_only_sound_chunks_are_present,
        a_read_waits_out_an_outage_and_killed_servers,
        a_long_outage_fails_the_reader_with_its_cause,
        a_reader_can_be_killed_during_an_outage,
        a_damaged_chunk_fails_the_reader_with_its_cause,
        a_recorded_start_is_fetched_before_it_is_read,
        a_recorded_start_outlives_one_whose_blob_arrived_early,
        a_bad_recorded_start_costs_nothing_but_time,
    };
    let no_fuse = File::options().read(true).write(true).open("/dev/fuse").is_err();
    let trials = eager.into_iter().chain(lazy.map(|trial| trial.with_ignored_flag(no_fuse)));
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
